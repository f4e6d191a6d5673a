// With n the normalised x and g = grad · weight:  out = (g − n · mean(g n)) / rms + carried.
// The weight's gradient is the sum of `terms` over the rows.
#from "common/tensors.wgsl" import along_row, bind with context
#include "common/reduce.wgsl"
#for name in ("x", "grad", "carried", "weight", "out", "terms")
{{ bind(name, ALIGNED) }}
#endfor

fn weighted(base: i32, c: i32, left: i32) -> vec4f {
    return grad_at(base + c, left){{ " * weight_at(c, left)" if "weight" in tensors }};
}

fn run(row: i32, t: i32) {
    let base = row * p.width;
    var sums = vec4f();
#call along_row("x_at(base + c, left)")
    sums += vec4f(dot(value, value), dot(value, weighted(base, c, left)), 0.0, 0.0);
#endcall
    let means = group_sum(sums) / f32(p.width);
    let scale = inverseSqrt(means.x + p.eps);
#call along_row("x_at(base + c, left)", again=true)
    let normed = value * scale;
    let slope = scale * (weighted(base, c, left) - normed * (means.y * scale));
    out_put(base + c, left, slope{{ " + carried_at(base + c, left)" if "carried" in tensors }});
#if "terms" in tensors
    terms_put(base + c, left, grad_at(base + c, left) * normed);
#endif
#endcall
}
