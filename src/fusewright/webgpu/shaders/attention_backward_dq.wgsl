// The gradient of q. A workgroup owns 64 queries, and loops over their keys.
#from "common/tensors.wgsl" import bind with context
#include "common/attention_backward.wgsl"
#set DIM_TILES = range((HEAD_DIM + 63) // 64)
{{ bind("grad_q", ALIGNED) }}

fn run(group: i32, tid: i32) {
    let batch_head = group % (p.batch_size * p.num_heads);
    let batch = batch_head / p.num_heads;
    let head = batch_head % p.num_heads;
    let first = (ceil_div(p.seqlen_q, 64) - 1 - group / (p.batch_size * p.num_heads)) * 64;
    let edges = load_stats(batch_head, vec4i(first, vec3i(min(first + 63, p.seqlen_q - 1))));
#for r in range(4)
    let i{{ r }} = vec4i(first + 4 * thread_row() + {{ r }});
    let stats{{ r }} = load_stats(batch_head, i{{ r }});
#endfor
#for d in DIM_TILES
    var dq{{ d }} = mat4x4f();
#endfor
    for (var tile = max(edges.start.x, 0); tile < min(edges.end.y, p.seqlen_k); tile += 64) {
        let keys = rows_k(batch, head / p.q_per_kv, tile);
        var ds = q_dot_k(rows_q(batch, head, first), keys);
        let dp = grad_dot_v(rows_grad(batch, head, first), rows_v(batch, head / p.q_per_kv, tile));
        let j = tile + 4 * thread_col() + LANES;
#for r in range(4)
        ds[{{ r }}] = softmax_backward(ds[{{ r }}], dp[{{ r }}], batch, head, i{{ r }}, j, stats{{ r }})[1];
#endfor
#for d in DIM_TILES
        dq{{ d }} = gemm_k(dq{{ d }}, ds, keys, {{ 64 * d }});
#endfor
    }
#for d in DIM_TILES
    store_grad_q(rows_grad_q(batch, head, first), {{ 64 * d }}, dq{{ d }}, vec4f(p.scale));
#endfor
}
