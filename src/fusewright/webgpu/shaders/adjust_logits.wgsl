// Applies the bias and the penalties to one row of the logits x, in place, and stores its maxima as `chunk_max.wgsl` does.
//
// `counts` says how often each token was generated, plus a half if it is in the prompt. The step's input token is
// counted here.
#from "common/tensors.wgsl" import bind with context
#include "common/sort_keys.wgsl"
{{ bind("counts", ALIGNED) }}
{{ bind("bias", ALIGNED) }}
#for name in ("maxima", "tokens", "positions")
{{ bind(name) }}
#endfor

fn update_counts(column: i32) -> vec4f {
    let before = counts_load4(column, p.width - column);
    let is_input = column + LANES == vec4i(tokens_load(p.row));
    let after = select(before, select(before + 1.0, vec4f(0.5), positions_load(p.row) < p.prompt_length), is_input);
    if any(is_input) {
        counts_store4(column, p.width - column, after);
    }
    return after;
}

fn run(group: i32, tid: i32) {
    let chunk = group * THREADS + tid;
    let num_chunks = ceil_div(p.width, 32);
    if chunk >= num_chunks {
        return;
    }
    var max_keys = vec4u();
    for (var column = 32 * chunk; column < min(32 * chunk + 32, p.width); column += 4) {
        let remaining = p.width - column;
        let raw = x_load4(p.row * p.width + column, remaining);
        let count = update_counts(column);
        var logits = raw{{ " + bias_load4(column, remaining)" if "bias" in tensors }};
        let penalized = select(logits / p.repetition_penalty, logits * p.repetition_penalty, logits < vec4f());
        logits = select(logits, penalized, count > vec4f());
        logits -= p.frequency_penalty * floor(count) + p.presence_penalty * min(floor(count), vec4f(1.0));
        logits = select(logits, raw, to_keys(raw) >= vec4u(KEY_OF_INFINITY));  // for `sample.wgsl` to find
        x_store4(p.row * p.width + column, remaining, logits);
        max_keys = max(max_keys, select(vec4u(), to_keys(logits), LANES < vec4i(remaining)));
    }
    maxima[p.row * num_chunks + chunk] = bitcast<i32>(max(max(max_keys.x, max_keys.y), max(max_keys.z, max_keys.w)));
}
