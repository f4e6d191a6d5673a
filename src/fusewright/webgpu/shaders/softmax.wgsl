// out = exp(x) / Σ exp(x), over each row.
#from "common/tensors.wgsl" import along_row, bind with context
#from "common/softmax.wgsl" import find_peak_and_weight with context
#include "common/reduce.wgsl"
#include "common/functions.wgsl"
{{ bind("x", ALIGNED) }}
{{ bind("out", ALIGNED) }}

fn score(i: i32, left: i32) -> vec4f { return x_at(i, left); }

fn run(row: i32, t: i32) {
    let base = row * p.width;
{{ find_peak_and_weight() }}
    let share = select(1.0 / found.y, nan(), found.y == 0.0);
#call along_row("score(base + c, left)", again=true)
    out_put(base + c, left, decay(value - found.x) * share);
#endcall
}
