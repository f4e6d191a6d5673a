// The gradient of q: a workgroup owns 64 queries, and walks along their keys.
#from "common/tensors.wgsl" import bind with context
#include "common/attention_backward.wgsl"
#set SLABS = range((CHANNELS + 63) // 64)
{{ bind("grad_q", ALIGNED) }}

fn run(group: i32, t: i32) {
    let pair = group % (p.batch * p.heads);
    let batch = pair / p.heads;
    let head = pair % p.heads;
    let first = (ceil_div(p.queries, 64) - 1 - group / (p.batch * p.heads)) * 64;
    let ends = notes_of(pair, vec4i(first, vec3i(min(first + 63, p.queries - 1))));
#for r in range(4)
    let i{{ r }} = vec4i(first + 4 * quad_y() + {{ r }});
    let notes{{ r }} = notes_of(pair, i{{ r }});
#endfor
#for slab in SLABS
    var total{{ slab }} = mat4x4f();
#endfor
    for (var tile = max(ends.start.x, 0); tile < min(ends.stop.y, p.keys); tile += 64) {
        let keys = rows_of_k(batch, head / p.sharing, tile);
        var slopes = q_by_k(rows_of_q(batch, head, first), keys);
        let pulls = grad_by_v(rows_of_grad(batch, head, first), rows_of_v(batch, head / p.sharing, tile));
        let j = tile + 4 * quad_x() + LANES;
#for r in range(4)
        slopes[{{ r }}] = pull_back(slopes[{{ r }}], pulls[{{ r }}], batch, head, i{{ r }}, j, notes{{ r }})[1];
#endfor
#for slab in SLABS
        total{{ slab }} = weigh_k(total{{ slab }}, slopes, keys, {{ 64 * slab }});
#endfor
    }
#for slab in SLABS
    write_grad_q(rows_of_grad_q(batch, head, first), {{ 64 * slab }}, total{{ slab }}, vec4f(p.scale));
#endfor
}
