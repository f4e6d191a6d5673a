// With P the softmax:  dS = P · (grad vᵀ − δ),  dq = dS k,  dk = dSᵀ q,  dv = Pᵀ grad
#from "common/tensors.wgsl" import bind with context
#include "common/attention.wgsl"
{{ bind("notes", true) }}

// What the forward pass recorded, for four queries.
struct Notes {
    peak: vec4f,
    log_weight: vec4f,
    start: vec4i,
    stop: vec4i,
    delta: vec4f,
}

fn notes_of(pair: i32, i: vec4i) -> Notes {
    let at = 8 * (pair * p.queries + min(i, vec4i(p.queries - 1)));
    let record = transpose(mat4x4f(notes_at(at.x, 4), notes_at(at.y, 4), notes_at(at.z, 4), notes_at(at.w, 4)));
    let delta = vec4f(notes_one(at.x + 4), notes_one(at.y + 4), notes_one(at.z + 4), notes_one(at.w + 4));
    return Notes(record[0], record[1], vec4i(record[2]), select(vec4i(), vec4i(record[3]), i < vec4i(p.queries)), delta);
}

// The weights after dropout, and dS.
fn pull_back(product: vec4f, pull: vec4f, batch: i32, head: i32, i: vec4i, j: vec4i, n: Notes) -> mat2x4f {
    let s = scores_of(product, batch, head, i, j, n.start, n.stop);
    let weights = exp(max((s.value - n.peak) - n.log_weight, vec4f(-200.0)));
    let slopes = weights * (pull * s.kept - n.delta) * s.slope;
    return mat2x4f(select(vec4f(), weights * s.kept, s.seen), select(vec4f(), slopes, s.seen));
}
