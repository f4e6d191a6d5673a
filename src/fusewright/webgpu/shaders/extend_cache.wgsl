// For the tokens of a prompt: rotates q into `queries`, and k into the cache, beside v. A thread takes four channels.
#from "common/tensors.wgsl" import bind with context
#include "common/rotary.wgsl"
{{ bind("queries", D % 4 == 0) }}

fn run(group: i32, t: i32) {
    let i = group * THREADS + t;
    let d = i % (PADDED / 4) * 4;
    let head = i / (PADDED / 4) % (p.heads + p.kv_heads);
    let token = i / (PADDED / 4 * (p.heads + p.kv_heads));
    let position = p.start + token;
    if token >= p.length {
        return;
    }
    if head < p.heads {
        let base = ((p.offset + token) * p.heads + head) * D;
        queries_put(base + d, D - d, rotated_q(base, d, position) * norm_of_q(base));
    } else {
        let base = ((p.offset + token) * p.kv_heads + head - p.heads) * D;
        cache_put(cached(position, 0, head - p.heads) + d, 4, rotated_k(base, d, position) * norm_of_k(base));
        cache_put(cached(position, 1, head - p.heads) + d, 4, v_at(base + d, D - d));
    }
}
