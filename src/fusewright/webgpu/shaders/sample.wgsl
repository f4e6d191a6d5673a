// Samples each row's next token from its logits x, and advances the row's position. Logits that hold NaN or +inf
// give INVALID_TOKEN.
//
// Top-k, top-p and min-p each keep the most likely tokens, so together they keep a certain probability mass. The sample
// is the token at which the cumulative mass, from the most likely down, exceeds a uniform fraction of that.
//
// A row of `sampling_params` is temperature, top_p and min_p. A row of `seeds_top_k` is the seed's two words and top_k.
#from "common/tensors.wgsl" import bind with context
#include "common/select.wgsl"
#include "common/math.wgsl"
#for name in ("sampling_params", "seeds_top_k", "tokens", "positions")
{{ bind(name) }}
#endfor

var<private> max_key: u32;
var<private> temperature: f32;

fn mass_of(keys: vec4u, weighted: bool) -> vec4f {
    if !weighted {
        return vec4f(1.0);
    }
    let probs = safe_exp((from_keys(keys) - from_keys(vec4u(max_key))) / temperature);
    return select(select(probs, vec4f(), keys <= vec4u(KEY_OF_MINUS_INFINITY)), vec4f(1.0), keys == vec4u(max_key));
}

fn mass_of_key(key: u32) -> f32 { return max(mass_of(vec4u(key), true).x, 1e-37); }

// The key below which a token is less than exp(-gap) times as likely as the most likely one.
fn key_below_max(gap: f32) -> u32 {
    return min(to_keys(from_keys(vec4u(max_key)) - temperature * gap).x, max_key);
}

// Reduced in two 16-bit halves, which float32 holds exactly.
fn find_max_key() -> u32 {
    var thread_max = 0u;
    for (var chunk = thread; chunk < num_chunks(); chunk += THREADS) {
        thread_max = max(thread_max, chunk_max(chunk));
    }
    let upper = u32(workgroup_max(vec4f(f32(thread_max >> 16u), 0.0, 0.0, 0.0)).x);
    let lower = select(0u, thread_max & 0xffffu, thread_max >> 16u == upper);
    return (upper << 16u) | u32(workgroup_max(vec4f(f32(lower), 0.0, 0.0, 0.0)).x);
}

// Returns the sampled key, and in `mass` the index among the tokens that tie at that key.
fn draw(position: i32) -> Threshold {
    let top_k = seeds_top_k_load(3 * row + 2);
    let top_p = sampling_params_load(3 * row + 1);
    let min_p = sampling_params_load(3 * row + 2);
    var min_key = key_below_max(40.0);  // the mass of all lower keys is less than a rounding error
    if top_k > 0 && top_k < p.width {
        min_key = search(f32(top_k - 1), false, min_key, max_key).key;
    }
    let min_p_key = max(min_key, key_below_max(-log(max(min_p, 1e-30))));
    let masses = mass_above(vec4u(min_key, vec3u(min_p_key)), true);
    var kept_mass = masses.y;
    if top_p < 1.0 {
        let cutoff = search(top_p * masses.x, true, min_key, max_key);
        let ties = ceil((top_p * masses.x - cutoff.mass) / mass_of_key(cutoff.key));
        kept_mass = min(kept_mass, max(cutoff.mass + ties * mass_of_key(cutoff.key), 1.0));
        min_key = cutoff.key;
    }
    let seed = bitcast<vec2u>(vec2i(seeds_top_k_load(3 * row), seeds_top_k_load(3 * row + 1)));
    let bits = fmix32(fmix32(fmix32(vec4u(seed.x)) + seed.y) + u32(position) * 0x9e3779b9u).x;
    let target_mass = f32(bits >> 9u) / 8388608.0 * kept_mass;
    let drawn = search(target_mass, true, min_key, max_key);
    return Threshold(drawn.key, min(floor((target_mass - drawn.mass) / mass_of_key(drawn.key)), f32(p.width)));
}

var<workgroup> token: i32;

fn select_token(key: u32, rank: i32) {
    var ties_seen = exclusive_count(key, key);
    for (var chunk = thread_chunks().x; chunk < thread_chunks().y && ties_seen <= rank; chunk++) {
        if chunk_max(chunk) >= key {
            for (var i = 32 * chunk; i < min(32 * chunk + 32, p.width); i++) {
                if load_key(row, i) == key {
                    if ties_seen == rank {
                        token = i;
                    }
                    ties_seen++;
                }
            }
        }
    }
    workgroupBarrier();
}

fn run(group: i32, tid: i32) {
    row = group;
    temperature = sampling_params_load(3 * row);
    max_key = find_max_key();
    select_token(max_key, 0);  // greedy, and also the fallback if rounding leaves a draw without a token
    let is_valid = max_key < KEY_OF_INFINITY;
    if is_valid && temperature > 0.0 {
        let drawn = draw(positions_load(row));
        select_token(drawn.key, i32(drawn.mass));
    }
    if tid == 0 {
        tokens[row] = select({{ INVALID_TOKEN }}, token, is_valid);
        positions[row] += 1;
    }
}
