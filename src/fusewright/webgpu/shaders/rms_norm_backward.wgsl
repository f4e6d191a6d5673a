// With n the normalised x and g = grad · weight:  out = (g − n · mean(g n)) / rms + grad_residual.
// The weight's gradient is the sum of `grad_weight_rows` over the rows.
#from "common/tensors.wgsl" import for_each_vec4, bind with context
#include "common/reduce.wgsl"
#for name in ("x", "grad", "grad_residual", "weight", "out", "grad_weight_rows")
{{ bind(name, ALIGNED) }}
#endfor

fn weighted_grad(base: i32, c: i32, remaining: i32) -> vec4f {
    return grad_load4(base + c, remaining){{ " * weight_load4(c, remaining)" if "weight" in tensors }};
}

fn run(row: i32, tid: i32) {
    let base = row * p.width;
    var sums = vec4f();
#call for_each_vec4("x_load4(base + c, remaining)")
    sums += vec4f(dot(value, value), dot(value, weighted_grad(base, c, remaining)), 0.0, 0.0);
#endcall
    let means = workgroup_sum(sums) / f32(p.width);
    let inv_rms = inverseSqrt(means.x + p.eps);
#call for_each_vec4("x_load4(base + c, remaining)", reuse=true)
    let normed = value * inv_rms;
    let grad_x = inv_rms * (weighted_grad(base, c, remaining) - normed * (means.y * inv_rms));
    out_store4(base + c, remaining, grad_x{{ " + grad_residual_load4(base + c, remaining)" if "grad_residual" in tensors }});
#if "grad_weight_rows" in tensors
    grad_weight_rows_store4(base + c, remaining, grad_load4(base + c, remaining) * normed);
#endif
#endcall
}
