// With P the softmax and dP = grad vᵀ:  dS = P · (dP − δ),  dq = dS k,  dk = dSᵀ q,  dv = Pᵀ grad
#from "common/tensors.wgsl" import bind with context
#include "common/attention.wgsl"
{{ bind("stats_delta", true) }}

// The forward pass's softmax statistics and key range, and δ, for four queries.
struct Stats {
    row_max: vec4f,
    log_sum: vec4f,
    start: vec4i,
    end: vec4i,
    delta: vec4f,
}

fn load_stats(batch_head: i32, i: vec4i) -> Stats {
    let at = 8 * (batch_head * p.seqlen_q + min(i, vec4i(p.seqlen_q - 1)));
    let saved = transpose(mat4x4f({% for c in "xyzw" %}stats_delta_load4(at.{{ c }}, 4), {% endfor %}));
    let delta = vec4f({% for c in "xyzw" %}stats_delta_load(at.{{ c }} + 4), {% endfor %});
    return Stats(saved[0], saved[1], vec4i(saved[2]), select(vec4i(), vec4i(saved[3]), i < vec4i(p.seqlen_q)), delta);
}

// Returns P after dropout, and dS.
fn softmax_backward(qk: vec4f, dp: vec4f, batch: i32, head: i32, i: vec4i, j: vec4i, stats: Stats) -> mat2x4f {
    let s = compute_scores(qk, batch, head, i, j, stats.start, stats.end);
    let probs = exp(max((s.value - stats.row_max) - stats.log_sum, vec4f(-200.0)));
    let ds = probs * (dp * s.dropout - stats.delta) * s.softcap_grad;
    return mat2x4f(select(vec4f(), probs * s.dropout, s.visible), select(vec4f(), ds, s.visible));
}
