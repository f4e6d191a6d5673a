// A row's highest score and its Σ exp(score − highest), in one pass. The shader defines `score(i, left)`.
#from "common/tensors.wgsl" import along_row with context
#include "common/reduce.wgsl"
#include "common/functions.wgsl"

fn peak_and_weight(base: i32, t: i32) -> vec2f {
    var peak = LOWEST;
    var weight = 0.0;
#call along_row()
    let inside = LANES < vec4i(left);
    let z = select(vec4f(LOWEST), score(base + c, left), inside);
    let highest = max(peak, max4(z));
    weight = weight * decay(vec4f(peak - highest)).x + sum4(select(vec4f(), decay(z - highest), inside));
    peak = highest;
#endcall
    let highest = group_max(vec4f(peak, 0.0, 0.0, 0.0)).x;
    return vec2f(highest, total_of(vec4f(weight * decay(vec4f(peak - highest)).x, 0.0, 0.0, 0.0)));
}
