// out = v · weight / sqrt(mean(v²) + eps), where v = x + residual.
#from "common/tensors.wgsl" import along_row, bind with context
#include "common/reduce.wgsl"
#for name in ("x", "residual", "weight", "out", "total")
{{ bind(name, ALIGNED) }}
#endfor

fn input(i: i32, left: i32) -> vec4f {
    return x_at(i, left){{ " + residual_at(i, left)" if "residual" in tensors }};
}

fn run(row: i32, t: i32) {
    let base = row * p.width;
    var squares = vec4f();
#call along_row("input(base + c, left)")
    squares += value * value;
#endcall
    let scale = inverseSqrt(total_of(squares) / f32(p.width) + p.eps);
#call along_row("input(base + c, left)", again=true)
    out_put(base + c, left, value * scale{{ " * weight_at(c, left)" if "weight" in tensors }});
#if "total" in tensors
    total_put(base + c, left, value);
#endif
#endcall
}
