// Chooses each row's token from its logits x, and moves the row on by one position.
//
// Each filter keeps the likeliest tokens, so together they leave a certain weight. A draw is the token at
// which the weight, summed from the top, passes a random share of that.
#from "common/tensors.wgsl" import bind with context
#include "common/ranking.wgsl"
#include "common/functions.wgsl"
#for name in ("settings", "draws", "tokens", "positions", "seen")
{{ bind(name) }}
#endfor

var<private> best: u32;
var<private> temperature: f32;

fn worth(keys: vec4u, by_weight: bool) -> vec4f {
    if !by_weight {
        return vec4f(1.0);
    }
    let weights = decay((values_of(keys) - values_of(vec4u(best))) / temperature);
    return select(select(weights, vec4f(), keys <= vec4u(KEY_OF_MINUS_INFINITY)), vec4f(1.0), keys == vec4u(best));
}

fn weight_of(key: u32) -> f32 { return max(worth(vec4u(key), true).x, 1e-37); }

// The key below which a token is less than exp(-gap) as likely as the best.
fn key_behind(gap: f32) -> u32 {
    return min(keys_of(values_of(vec4u(best)) - temperature * gap).x, best);
}

// In two halves, which float32 holds exactly.
fn highest_key() -> u32 {
    var own = 0u;
    for (var chunk = thread; chunk < chunks(); chunk += THREADS) {
        own = max(own, peak_of(chunk));
    }
    let upper = u32(group_max(vec4f(f32(own >> 16u), 0.0, 0.0, 0.0)).x);
    let lower = select(0u, own & 0xffffu, own >> 16u == upper);
    return (upper << 16u) | u32(group_max(vec4f(f32(lower), 0.0, 0.0, 0.0)).x);
}

// The drawn key, and which of the tokens that have it.
fn draw(position: i32) -> Found {
    let top_k = draws_one(4 * row + 2);
    let top_p = settings_one(4 * row + 1);
    let min_p = settings_one(4 * row + 2);
    var lowest = key_behind(40.0);  // all the rest together weigh less than a rounding error
    if top_k > 0 && top_k < p.width {
        lowest = locate(f32(top_k - 1), false, lowest, best).key;
    }
    let likely = max(lowest, key_behind(-log(max(min_p, 1e-30))));
    let totals = measure(vec4u(lowest, vec3u(likely)), true);
    var kept = totals.y;
    if top_p < 1.0 {
        let last = locate(top_p * totals.x, true, lowest, best);
        let ties = ceil((top_p * totals.x - last.above) / weight_of(last.key));
        kept = min(kept, max(last.above + ties * weight_of(last.key), 1.0));
        lowest = last.key;
    }
    let seed = bitcast<vec2u>(vec2i(draws_one(4 * row), draws_one(4 * row + 1)));
    let bits = scramble(scramble(scramble(vec4u(seed.x)) + seed.y) + u32(position) * 0x9e3779b9u).x;
    let goal = f32(bits >> 9u) / 8388608.0 * kept;
    let found = locate(goal, true, lowest, best);
    return Found(found.key, min(floor((goal - found.above) / weight_of(found.key)), f32(p.width)));
}

var<workgroup> token: i32;

fn choose(key: u32, rank: i32) {
    var passed = count_before(key, key);
    for (var chunk = own_chunks().x; chunk < own_chunks().y && passed <= rank; chunk++) {
        if peak_of(chunk) >= key {
            for (var i = 32 * chunk; i < min(32 * chunk + 32, p.width); i++) {
                if key_of(row, i) == key {
                    if passed == rank {
                        token = i;
                    }
                    passed++;
                }
            }
        }
    }
    workgroupBarrier();
}

fn run(group: i32, t: i32) {
    row = group;
    temperature = settings_one(4 * row);
    best = highest_key();
    choose(best, 0);  // which also stands if rounding leaves a draw without a token
    if temperature > 0.0 {
        let drawn = draw(positions_one(row));
        choose(drawn.key, i32(drawn.above));
    }
    if t == 0 {
        tokens[row] = token;
        positions[row] += 1;
        seen[row * chunks() + token / 32] |= bitcast<i32>(1u << u32(token % 32));
    }
}
