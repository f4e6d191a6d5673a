// The gradients of k and v. A workgroup owns 64 keys, and loops over the queries of every head in their GQA group.
#from "common/tensors.wgsl" import bind with context
#include "common/attention_backward.wgsl"
#set DIM_TILES = range((HEAD_DIM + 63) // 64)
{{ bind("grad_k", ALIGNED) }}
{{ bind("grad_v", ALIGNED) }}

fn run(group: i32, tid: i32) {
    let num_kv_heads = p.num_heads / p.q_per_kv;
    let batch = group / num_kv_heads % p.batch_size;
    let kv_head = group % num_kv_heads;
    let first = group / (p.batch_size * num_kv_heads) * 64;
#for d in DIM_TILES
    var dk{{ d }} = mat4x4f();
    var dv{{ d }} = mat4x4f();
#endfor
    let end = min(first + 64 - p.causal_offset + p.window_left, p.seqlen_q);
    for (var head = kv_head * p.q_per_kv; head < (kv_head + 1) * p.q_per_kv; head++) {
        for (var tile = max(first - p.causal_offset - p.window_right, 0); tile < end; tile += 64) {
            let batch_head = batch * p.num_heads + head;
            let edges = load_stats(batch_head, vec4i(tile, vec3i(min(tile + 63, p.seqlen_q - 1))));
            if edges.start.x > first + 63 {  // a later sequence
                break;
            }
            if edges.end.y <= first {
                continue;
            }
            let queries = rows_q(batch, head, tile);
            let grads = rows_grad(batch, head, tile);
            var probs = k_dot_q(rows_k(batch, kv_head, first), queries);
            var ds = v_dot_grad(rows_v(batch, kv_head, first), grads);
            let i = tile + 4 * thread_col() + LANES;
            let stats = load_stats(batch_head, i);
#for r in range(4)
            let p_ds{{ r }} = softmax_backward(probs[{{ r }}], ds[{{ r }}], batch, head, i, vec4i(first + 4 * thread_row() + {{ r }}), stats);
            probs[{{ r }}] = p_ds{{ r }}[0];
            ds[{{ r }}] = p_ds{{ r }}[1];
#endfor
#for d in DIM_TILES
            dv{{ d }} = gemm_grad(dv{{ d }}, probs, grads, {{ 64 * d }});
            dk{{ d }} = gemm_q(dk{{ d }}, ds, queries, {{ 64 * d }});
#endfor
        }
    }
#for d in DIM_TILES
    store_grad_k(rows_grad_k(batch, kv_head, first), {{ 64 * d }}, dk{{ d }}, vec4f(p.scale));
    store_grad_v(rows_grad_v(batch, kv_head, first), {{ 64 * d }}, dv{{ d }}, vec4f(1.0));
#endfor
}
