// out = exp(x) / Σ exp(x), over each row.
#from "common/tensors.wgsl" import for_each_vec4, bind with context
#from "common/softmax.wgsl" import online_softmax with context
#include "common/reduce.wgsl"
#include "common/math.wgsl"
{{ bind("x", ALIGNED) }}
{{ bind("out", ALIGNED) }}

fn score(i: i32, remaining: i32) -> vec4f { return x_load4(i, remaining); }

fn run(row: i32, tid: i32) {
    let base = row * p.width;
{{ online_softmax() }}
    let inv_sum = select(1.0 / max_sum.y, nan(), max_sum.y == 0.0);
#call for_each_vec4("score(base + c, remaining)", reuse=true)
    out_store4(base + c, remaining, safe_exp(value - max_sum.x) * inv_sum);
#endcall
}
