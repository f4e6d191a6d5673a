// The norms of heads and RoPE, for the generator. For each position, `cos_sin` holds ROTARY_DIM / 2 cosines and then as
// many sines. `norm_weight` holds q's weight and then k's. With OUTPUT_GATE, each head of q is followed by its gate.
// The KV cache is [positions, 2, num_kv_heads, PADDED_DIM].
#from "common/tensors.wgsl" import bind with context
#include "common/math.wgsl"
#for name in ("q", "k", "v", "norm_weight", "cos_sin")
{{ bind(name) }}
#endfor
{{ bind("cache", true) }}

const HEAD_DIM = {{ HEAD_DIM }};
const ROTARY_DIM = {{ ROTARY_DIM }};
const PADDED_DIM = {{ (HEAD_DIM + 3) // 4 * 4 }};

fn q_offset(token: i32, head: i32) -> i32 { return (token * p.num_heads + head) * {{ HEAD_DIM * (1 + OUTPUT_GATE) }}; }

fn cache_offset(position: i32, is_value: i32, kv_head: i32) -> i32 {
    return ((2 * position + is_value) * p.num_kv_heads + kv_head) * PADDED_DIM;
}

#for x in "qk"
// Elements d to d + 3 of the head at `base`, weighted and rotated, but not yet divided by its RMS.
fn rope_{{ x }}(base: i32, d: i32, position: i32) -> vec4f {
    var result = vec4f();
#for j in range(4)
    {
        let dim = min(d + {{ j }}, HEAD_DIM - 1);
        let partner = (dim + ROTARY_DIM / 2) % ROTARY_DIM;
        var pair = vec2f({{ x }}_load(base + dim), select(1.0, -1.0, dim < ROTARY_DIM / 2) * {{ x }}_load(base + partner));
#if "norm_weight" in tensors
        pair *= vec2f(norm_weight_load({{ "HEAD_DIM + " if x == "k" }}dim), norm_weight_load({{ "HEAD_DIM + " if x == "k" }}partner)) + p.weight_offset;
#endif
        let angle = position * ROTARY_DIM + dim % (ROTARY_DIM / 2);
        let rotated = pair.x * cos_sin_load(angle) + pair.y * cos_sin_load(angle + ROTARY_DIM / 2);
        result[{{ j }}] = select(pair.x, rotated, dim < ROTARY_DIM);
    }
#endfor
    return select(vec4f(), result, d + LANES < vec4i(HEAD_DIM));
}
#endfor

// From the sums of squares of a head of q, k and v, to what multiplies each: 1 / RMS, or 1 if it has no norm.
fn inv_rms(squares: vec3f) -> vec3f {
    const IS_NORMED = vec3(vec2({{ ("norm_weight" in tensors) | lower }}), {{ V_NORM | lower }});
    return select(vec3f(1.0), inverseSqrt(squares / f32(HEAD_DIM) + p.eps), IS_NORMED);
}

fn query_growth(position: i32) -> f32 {
    return 1.0{{ " + p.growth * log(f32(1 + position / p.growth_interval))" if QUERY_GROWTH }};
}

// What multiplies elements d to d + 3 of the output, for the head of q at `base`.
fn output_gate(base: i32, d: i32) -> vec4f {
    return {{ "sigmoid(q_load4(base + HEAD_DIM + d, HEAD_DIM - d))" if OUTPUT_GATE else "vec4f(1.0)" }};
}
