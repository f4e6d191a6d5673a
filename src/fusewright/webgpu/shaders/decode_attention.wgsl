// Attention for one new token: QK norm, RoPE, the cache write, and one head over one split of the cache.
//
// Splits take turns at tiles of THREADS positions. The new token joins from workgroup memory, so no group reads
// what another has just written. With several splits, `merge_splits` finishes the work.
#from "common/tensors.wgsl" import bind with context
#include "common/rotary.wgsl"
#include "common/reduce.wgsl"
#include "common/functions.wgsl"
#set QUADS = (D + 3) // 4
#set LINES = THREADS // QUADS
{{ bind("positions") }}
{{ bind("out", D % 4 == 0 or SPLIT) }}

const QUADS = {{ QUADS }};
const LINES = {{ LINES }};  // positions whose values are weighed at once
var<workgroup> fresh: array<vec4f, 3 * QUADS>;  // the token's q, k and v
var<workgroup> weights: array<f32, THREADS>;
var<workgroup> totals: array<vec4f, THREADS>;

fn run(group: i32, t: i32) {
    let head = group % p.heads;
    let split = group / p.heads;
    let kv_head = head / (p.heads / p.kv_heads);
    let position = positions_one(p.row);
    let d = t % QUADS * 4;
    let line = t / QUADS;
    let own = (p.row * p.heads + head) * D;
    let shared_own = (p.row * p.kv_heads + kv_head) * D;
    let stores = split == 0 && head % (p.heads / p.kv_heads) == 0;
    if line == 0 {
        fresh[t] = rotated_q(own, d, position) * (norm_of_q(own) * p.scale);
    } else if line <= 2 {
        var value = v_at(shared_own + d, D - d);
        if line == 1 {
            value = rotated_k(shared_own, d, position) * norm_of_k(shared_own);
        }
        fresh[t] = value;
        cache_put(cached(position, line - 1, kv_head) + d, select(0, 4, stores), value);
    }
    workgroupBarrier();

    // The first split starts from the new token. The others start from nothing.
    var peak = LOWEST;
    var weight = f32(split == 0 && t == 0);  // this thread's part of it
    var total = select(vec4f(), fresh[2 * QUADS + t % QUADS], split == 0 && line == 0);
    if split == 0 {
        var products = vec4f();
#for i in range(QUADS)
        products += fresh[{{ i }}] * fresh[{{ QUADS + i }}];
#endfor
        peak = sum4(products);
    }
    for (var tile = max(position + 1 - p.window, 0) + split * THREADS; tile < position; tile += p.splits * THREADS) {
        let key = cached(min(tile + t, position - 1), 0, kv_head);
        var products = vec4f();
#for i in range(QUADS)
        products += fresh[{{ i }}] * cache_at(key + {{ 4 * i }}, 4);
#endfor
        let score = sum4(products);
        let highest = max(peak, group_max(vec4f(score, 0.0, 0.0, 0.0)).x);
        let shares = decay(vec4f(peak - highest, score - highest, 0.0, 0.0));
        weights[t] = select(0.0, shares.y, tile + t < position);
        weight = weight * shares.x + weights[t];
        total *= shares.x;
        peak = highest;
        workgroupBarrier();
        for (var first = line; first < min(THREADS, position - tile); first += 8 * LINES) {
#for u in range(8)
            {
                let j = first + {{ u }} * LINES;
                let value = cache_at(cached(min(tile + j, position - 1), 1, kv_head) + d, 4);
                total += select(0.0, weights[j % THREADS], j < THREADS) * value;
            }
#endfor
        }
        workgroupBarrier();
    }

    totals[t] = total;
    weight = total_of(vec4f(weight, 0.0, 0.0, 0.0));
    workgroupBarrier();
    if line == 0 {
        for (var i = 1; i < LINES; i++) {
            total += totals[i * QUADS + t];
        }
#if SPLIT
        out_put(group * (PADDED + 4) + d, 4, total);
        out_put(group * (PADDED + 4) + PADDED, select(0, 4, t == 0), vec4f(peak, weight, 0.0, 0.0));
#else
        out_put(own + d, D - d, total / weight);
#endif
    }
}
