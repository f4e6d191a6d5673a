// QK norm and RoPE for the generator. For each position, `cos_sin` holds HEAD_DIM / 2 cosines and then as many sines.
// `norm_weight` holds q's weight and then k's. The KV cache is [positions, 2, num_kv_heads, PADDED_DIM].
#from "common/tensors.wgsl" import bind with context
#for name in ("q", "k", "v", "norm_weight", "cos_sin")
{{ bind(name) }}
#endfor
{{ bind("cache", true) }}

const HEAD_DIM = {{ HEAD_DIM }};
const PADDED_DIM = {{ (HEAD_DIM + 3) // 4 * 4 }};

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
        let partner = (dim + HEAD_DIM / 2) % HEAD_DIM;
        var pair = vec2f({{ x }}_load(base + dim), select(1.0, -1.0, dim < HEAD_DIM / 2) * {{ x }}_load(base + partner));
#if "norm_weight" in tensors
        pair *= vec2f(norm_weight_load({{ "HEAD_DIM + " if x == "k" }}dim), norm_weight_load({{ "HEAD_DIM + " if x == "k" }}partner));
#endif
        let angle = position * HEAD_DIM + dim % (HEAD_DIM / 2);
        result[{{ j }}] = pair.x * cos_sin_load(angle) + pair.y * cos_sin_load(angle + HEAD_DIM / 2);
    }
#endfor
    return select(vec4f(), result, d + LANES < vec4i(HEAD_DIM));
}

// 1 / RMS, or 1 if the model has no QK norm.
fn inv_rms_{{ x }}(base: i32) -> f32 {
#if "norm_weight" in tensors
    var squares = vec4f();
    for (var d = 0; d < HEAD_DIM; d += 4) {
        let value = {{ x }}_load4(base + d, HEAD_DIM - d);
        squares += value * value;
    }
    return inverseSqrt(sum4(squares) / f32(HEAD_DIM) + p.eps);
#else
    return 1.0;
#endif
}
#endfor
