// The gradients of k and v: a workgroup owns 64 keys, and walks along the queries of every head that shares them.
#from "common/tensors.wgsl" import bind with context
#include "common/attention_backward.wgsl"
#set SLABS = range((CHANNELS + 63) // 64)
{{ bind("grad_k", ALIGNED) }}
{{ bind("grad_v", ALIGNED) }}

fn run(group: i32, t: i32) {
    let kv_heads = p.heads / p.sharing;
    let batch = group / kv_heads % p.batch;
    let kv_head = group % kv_heads;
    let first = group / (p.batch * kv_heads) * 64;
#for slab in SLABS
    var total_k{{ slab }} = mat4x4f();
    var total_v{{ slab }} = mat4x4f();
#endfor
    let stop = min(first + 64 - p.shift + p.before, p.queries);
    for (var head = kv_head * p.sharing; head < (kv_head + 1) * p.sharing; head++) {
        for (var tile = max(first - p.shift - p.after, 0); tile < stop; tile += 64) {
            let pair = batch * p.heads + head;
            let ends = notes_of(pair, vec4i(tile, vec3i(min(tile + 63, p.queries - 1))));
            if ends.start.x > first + 63 {  // a later document
                break;
            }
            if ends.stop.y <= first {
                continue;
            }
            let queries = rows_of_q(batch, head, tile);
            let upstream = rows_of_grad(batch, head, tile);
            var weights = k_by_q(rows_of_k(batch, kv_head, first), queries);
            var slopes = v_by_grad(rows_of_v(batch, kv_head, first), upstream);
            let i = tile + 4 * quad_x() + LANES;
            let known = notes_of(pair, i);
#for r in range(4)
            let pulled{{ r }} = pull_back(weights[{{ r }}], slopes[{{ r }}], batch, head, i, vec4i(first + 4 * quad_y() + {{ r }}), known);
            weights[{{ r }}] = pulled{{ r }}[0];
            slopes[{{ r }}] = pulled{{ r }}[1];
#endfor
#for slab in SLABS
            total_v{{ slab }} = weigh_grad(total_v{{ slab }}, weights, upstream, {{ 64 * slab }});
            total_k{{ slab }} = weigh_q(total_k{{ slab }}, slopes, queries, {{ 64 * slab }});
#endfor
        }
    }
#for slab in SLABS
    write_grad_k(rows_of_grad_k(batch, kv_head, first), {{ 64 * slab }}, total_k{{ slab }}, vec4f(p.scale));
    write_grad_v(rows_of_grad_v(batch, kv_head, first), {{ 64 * slab }}, total_v{{ slab }}, vec4f(1.0));
#endfor
}
