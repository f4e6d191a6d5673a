// Prefill: applies the norms and RoPE, writes q to `q_out` and any output gates to `gates`, and appends k and v to the
// KV cache. A thread takes four elements.
#from "common/tensors.wgsl" import bind with context
#include "common/rotary.wgsl"
{{ bind("q_out", HEAD_DIM % 4 == 0) }}
{{ bind("gates", HEAD_DIM % 4 == 0) }}

#for x in "qkv"
fn inv_rms_{{ x }}(base: i32) -> f32 {
    var squares = vec4f();
#if (V_NORM if x == "v" else "norm_weight" in tensors)
    for (var d = 0; d < HEAD_DIM; d += 4) {
        let value = {{ x }}_load4(base + d, HEAD_DIM - d);
        squares += value * value;
    }
#endif
    return inv_rms(vec3f(sum4(squares)))[{{ loop.index0 }}];
}
#endfor

fn run(group: i32, tid: i32) {
    let i = group * THREADS + tid;
    let d = i % (PADDED_DIM / 4) * 4;
    let head = i / (PADDED_DIM / 4) % (p.num_heads + p.num_kv_heads);
    let token = i / (PADDED_DIM / 4 * (p.num_heads + p.num_kv_heads));
    let position = p.start_position + token;
    if token >= p.num_tokens {
        return;
    }
    if head < p.num_heads {
        let base = q_offset(p.first_token + token, head);
        let index = ((p.first_token + token) * p.num_heads + head) * HEAD_DIM + d;
        q_out_store4(index, HEAD_DIM - d, rope_q(base, d, position) * (inv_rms_q(base) * query_growth(position)));
#if OUTPUT_GATE
        gates_store4(index, HEAD_DIM - d, output_gate(base, d));
#endif
    } else {
        let base = ((p.first_token + token) * p.num_kv_heads + head - p.num_heads) * HEAD_DIM;
        cache_store4(cache_offset(position, 0, head - p.num_heads) + d, 4, rope_k(base, d, position) * inv_rms_k(base));
        cache_store4(cache_offset(position, 1, head - p.num_heads) + d, 4, v_load4(base + d, HEAD_DIM - d) * inv_rms_v(base));
    }
}
