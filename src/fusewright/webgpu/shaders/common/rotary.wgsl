// The QK norm and RoPE of a generator. `waves` holds, for each position, D / 2 cosines and then as many sines.
// A cache is [positions, keys and values, KV heads, PADDED channels].
#from "common/tensors.wgsl" import bind with context
#for name in ("q", "k", "v", "gains", "waves")
{{ bind(name) }}
#endfor
{{ bind("cache", true) }}

const D = {{ D }};
const PADDED = {{ (D + 3) // 4 * 4 }};

fn cached(position: i32, values: i32, kv_head: i32) -> i32 {
    return ((2 * position + values) * p.kv_heads + kv_head) * PADDED;
}

#for x in "qk"
// Channels d to d + 3 of the head at `base`. They are not yet divided by its RMS.
fn rotated_{{ x }}(base: i32, d: i32, position: i32) -> vec4f {
    var result = vec4f();
#for j in range(4)
    {
        let own = min(d + {{ j }}, D - 1);
        let other = (own + D / 2) % D;
        var pair = vec2f({{ x }}_one(base + own), select(1.0, -1.0, own < D / 2) * {{ x }}_one(base + other));
#if "gains" in tensors
        pair *= vec2f(gains_one({{ "D + " if x == "k" }}own), gains_one({{ "D + " if x == "k" }}other));
#endif
        let angle = position * D + own % (D / 2);
        result[{{ j }}] = pair.x * waves_one(angle) + pair.y * waves_one(angle + D / 2);
    }
#endfor
    return select(vec4f(), result, d + LANES < vec4i(D));
}

// 1 / RMS, or 1 if the model has no QK norm.
fn norm_of_{{ x }}(base: i32) -> f32 {
#if "gains" in tensors
    var squares = vec4f();
    for (var d = 0; d < D; d += 4) {
        let value = {{ x }}_at(base + d, D - d);
        squares += value * value;
    }
    return inverseSqrt(sum4(squares) / f32(D) + p.eps);
#else
    return 1.0;
#endif
}
#endfor
