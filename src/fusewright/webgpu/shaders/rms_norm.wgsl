// out = v · (weight + weight_offset) / sqrt(mean(v²) + eps), where v = x + residual.
#from "common/tensors.wgsl" import for_each_vec4, bind with context
#include "common/reduce.wgsl"
#for name in ("x", "residual", "weight", "out", "residual_out")
{{ bind(name, ALIGNED) }}
#endfor

fn input(i: i32, remaining: i32) -> vec4f {
    return x_load4(i, remaining){{ " + residual_load4(i, remaining)" if "residual" in tensors }};
}

fn run(row: i32, tid: i32) {
    let base = row * p.width;
    var squares = vec4f();
#call for_each_vec4("input(base + c, remaining)")
    squares += value * value;
#endcall
    let inv_rms = inverseSqrt(workgroup_sum_all(squares) / f32(p.width) + p.eps);
#call for_each_vec4("input(base + c, remaining)", reuse=true)
    out_store4(base + c, remaining, value * inv_rms{{ " * (weight_load4(c, remaining) + p.weight_offset)" if "weight" in tensors }});
#if "residual_out" in tensors
    residual_out_store4(base + c, remaining, value);
#endif
#endcall
}
