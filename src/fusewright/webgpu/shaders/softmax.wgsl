// out = exp(x) / Σ exp(x), over each row.
#from "common/tensors.wgsl" import along_row, bind with context
#include "common/softmax.wgsl"
{{ bind("x", ALIGNED) }}
{{ bind("out", ALIGNED) }}

fn score(i: i32, left: i32) -> vec4f { return x_at(i, left); }

fn run(row: i32, t: i32) {
    let base = row * p.width;
    let found = peak_and_weight(base, t);
    let share = select(1.0 / found.y, nan(), found.y == 0.0);
#call along_row()
    if left > 0 {
        out_put(base + c, left, decay(score(base + c, left) - found.x) * share);
    }
#endcall
}
