// out = x · (grad − Σ grad x), where x is the softmax.
#from "common/tensors.wgsl" import along_row, bind with context
#include "common/reduce.wgsl"
#for name in ("x", "grad", "out")
{{ bind(name, ALIGNED) }}
#endfor

fn run(row: i32, t: i32) {
    let base = row * p.width;
    var products = vec4f();
#call along_row("x_at(base + c, left)")
    products += value * grad_at(base + c, left);
#endcall
    let mean = total_of(products);
#call along_row("x_at(base + c, left)", again=true)
    out_put(base + c, left, value * (grad_at(base + c, left) - mean));
#endcall
}
