// out = x · (grad − Σ grad x), where x is the softmax's output.
#from "common/tensors.wgsl" import for_each_vec4, bind with context
#include "common/reduce.wgsl"
#for name in ("x", "grad", "out")
{{ bind(name, ALIGNED) }}
#endfor

fn run(row: i32, tid: i32) {
    let base = row * p.width;
    var products = vec4f();
#call for_each_vec4("x_load4(base + c, remaining)")
    products += value * grad_load4(base + c, remaining);
#endcall
    let delta = workgroup_sum_all(products);
#call for_each_vec4("x_load4(base + c, remaining)", reuse=true)
    out_store4(base + c, remaining, value * (grad_load4(base + c, remaining) - delta));
#endcall
}
