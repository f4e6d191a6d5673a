// residual = (residual + multiplier · rms_norm(x)) · scale · layer_scalar, in place. Without a weight there is no norm.
#from "common/tensors.wgsl" import for_each_vec4, bind with context
#include "common/reduce.wgsl"
#for name in ("x", "weight", "residual")
{{ bind(name, ALIGNED) }}
#endfor
{{ bind("layer_scalar") }}

fn run(row: i32, tid: i32) {
    let base = row * p.width;
    let scale = p.scale{{ " * layer_scalar_load(0)" if "layer_scalar" in tensors }};
    var squares = vec4f();
#call for_each_vec4("x_load4(base + c, remaining)")
    squares += value * value;
#endcall
    let multiplier = p.multiplier{{ " * inverseSqrt(workgroup_sum_all(squares) / f32(p.width) + p.eps)" if "weight" in tensors }};
#call for_each_vec4("x_load4(base + c, remaining)", reuse=true)
    let branch = value * multiplier{{ " * (weight_load4(c, remaining) + p.weight_offset)" if "weight" in tensors }};
    residual_store4(base + c, remaining, (residual_load4(base + c, remaining) + branch) * scale);
#endcall
}
