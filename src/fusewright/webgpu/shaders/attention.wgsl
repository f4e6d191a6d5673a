// out = softmax(scores) · v, with an online softmax over tiles of keys. For the backward pass, `stats` gets each
// query's row max, the log of its row sum, and the start and end of its key range.
#from "common/tensors.wgsl" import bind with context
#include "common/attention.wgsl"
#set DIM_TILES = (HEAD_DIM + 63) // 64
{{ bind("out", ALIGNED) }}
{{ bind("stats", true) }}
{{ bind("cu_seqlens") }}

// A loop over the output's tiles of 64 columns. It is unrolled while their accumulators fit in registers.
#macro for_each_dim_tile()
#for d in range(DIM_TILES if DIM_TILES <= 4 else 1)
    {{ "{ const d = %d;" % d if DIM_TILES <= 4 else "for (var d = 0; d < %d; d++) {" % DIM_TILES }}
        {{ caller() }}
    }
#endfor
#endmacro

// The range of keys that the causal mask, the sliding window and the query's sequence allow.
fn key_range(query: i32) -> vec2i {
    let i = min(query, p.seqlen_q - 1);
    var keys = vec2i(
        max(i + p.causal_offset - p.window_left, 0),
        min(i + p.causal_offset + p.window_right + 1, p.seqlen_k),
    );
#if "cu_seqlens" in tensors
    var range = vec2i(0, p.num_seqs);
    while range.y - range.x > 1 {
        let middle = (range.x + range.y) / 2;
        range = select(vec2i(range.x, middle), vec2i(middle, range.y), cu_seqlens_load(middle) <= i);
    }
    keys = vec2i(max(keys.x, cu_seqlens_load(range.x)), min(keys.y, cu_seqlens_load(range.y)));
#endif
    return keys;
}

// Sum or max over the 16 threads that share these four rows.
fn row_reduce(value: vec4f, is_sum: bool) -> vec4f {
    smem_store(thread_col(), thread_row(), value);
    workgroupBarrier();
    var result = smem[0][0][thread_row()];
#for i in range(1, 16)
    let other{{ i }} = smem[{{ i }} / K_UNROLL][{{ i }} % K_UNROLL][thread_row()];
    result = select(max(result, other{{ i }}), result + other{{ i }}, is_sum);
#endfor
    workgroupBarrier();
    return result;
}

// NaN unless cu_seqlens is non-decreasing from 0 to the number of tokens, and else 1.
fn nan_if_invalid() -> vec4f {
#if "cu_seqlens" in tensors
    var invalid = cu_seqlens_load(0) != 0 || cu_seqlens_load(p.num_seqs) != p.seqlen_k;
    for (var n = thread_col(); n < p.num_seqs; n += 16) {
        invalid |= cu_seqlens_load(n) > cu_seqlens_load(n + 1);
    }
    return select(vec4f(1.0), vec4f(nan()), row_reduce(vec4f(f32(invalid)), false).x > 0.0);
#else
    return vec4f(1.0);
#endif
}

fn run(group: i32, tid: i32) {
    let batch_head = group % (p.batch_size * p.num_heads);
    let batch = batch_head / p.num_heads;
    let head = batch_head % p.num_heads;
    // The last queries go first: under a causal mask they have the most keys.
    let first = (ceil_div(p.seqlen_q, 64) - 1 - group / (p.batch_size * p.num_heads)) * 64;
    let i = first + 4 * thread_row();
#for r in range(4)
    let keys{{ r }} = key_range(i + {{ r }});
#endfor
    var row_max = vec4f(LOWEST);
    var row_sum = vec4f();  // partial: over this thread's columns
    var acc: array<mat4x4f, {{ DIM_TILES }}>;

    let end = key_range(first + 63).y;
    for (var tile = key_range(first).x; tile < end; tile += 64) {
        var probs = q_dot_k(rows_q(batch, head, first), rows_k(batch, head / p.q_per_kv, tile));
        let j = tile + 4 * thread_col() + LANES;
        var new_max = row_max;
#for r in range(4)
        let s{{ r }} = compute_scores(probs[{{ r }}], batch, head, vec4i(i + {{ r }}), j, vec4i(keys{{ r }}.x), vec4i(keys{{ r }}.y));
        new_max[{{ r }}] = max(new_max[{{ r }}], max4(select(vec4f(LOWEST), s{{ r }}.value, s{{ r }}.visible)));
#endfor
        new_max = row_reduce(new_max, false);
        let alpha = safe_exp(row_max - new_max);
        row_max = new_max;
#for r in range(4)
        probs[{{ r }}] = select(vec4f(), safe_exp(s{{ r }}.value - row_max[{{ r }}]), s{{ r }}.visible);
        row_sum[{{ r }}] = row_sum[{{ r }}] * alpha[{{ r }}] + sum4(probs[{{ r }}]);
        probs[{{ r }}] *= s{{ r }}.dropout;
#endfor
#call for_each_dim_tile()
        let rescaled = mat4x4f({% for r in range(4) %}acc[d][{{ r }}] * alpha[{{ r }}], {% endfor %});
        acc[d] = gemm_v(rescaled, probs, rows_v(batch, head / p.q_per_kv, tile), 64 * d);
#endcall
    }

    row_sum = row_reduce(row_sum, true);
    row_sum = select(row_sum, vec4f(1.0), row_sum == vec4f());  // a fully masked query gives 0
    let out_scale = nan_if_invalid() / row_sum;
#call for_each_dim_tile()
    store_out(rows_out(batch, head, first), 64 * d, acc[d], out_scale);
#endcall
#for r in range(4 if "stats" in tensors else 0)
    if thread_col() == 0 && i + {{ r }} < p.seqlen_q {
        stats_store4(4 * (batch_head * p.seqlen_q + i + {{ r }}), 4, vec4f(row_max[{{ r }}], log(row_sum[{{ r }}]), vec2f(keys{{ r }})));
    }
#endfor
}
