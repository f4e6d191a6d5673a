// out = c · (conv(b · x) + bias), where a row of `inputs` is b, c and x. `params` is the weight and then any bias.
#include "common/recurrent.wgsl"

fn run(group: i32, tid: i32) {
    let channel = 4 * (group * THREADS + tid);
    let remaining = p.channels - channel;
    let position = start_position();
    let bias = {{ "params_load4(p.channels * %d + channel, remaining)" % CONV_WIDTH if HAS_BIAS else "vec4f()" }};
    load_taps(channel);
    load_state(group, position);
    for (var token = p.first_token; token < p.first_token + p.num_tokens; token++) {
#for name in "bcx"
        let {{ name }} = inputs_load4((3 * token + {{ loop.index0 }}) * p.channels + channel, remaining);
#endfor
        out_store4(token * p.channels + channel, remaining, c * (convolve(b * x) + bias));
    }
    store_state(group, position + p.num_tokens);
}
