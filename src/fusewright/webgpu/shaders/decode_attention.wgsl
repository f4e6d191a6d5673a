// Split-KV decode attention for one new token, fused with the norms of heads, RoPE, the KV cache write and the output
// gate. A workgroup takes one head over one split.
//
// Tiles of THREADS positions go to the splits round-robin. The new token is read from workgroup memory, so no workgroup
// reads what another has just written. With several splits, `merge_splits.wgsl` combines their results.
#from "common/tensors.wgsl" import bind with context
#include "common/rotary.wgsl"
#include "common/reduce.wgsl"
#set VECS = (HEAD_DIM + 3) // 4
#set V_ROWS = THREADS // VECS
#set QKV_STEPS = range((3 * VECS + THREADS - 1) // THREADS)
{{ bind("positions") }}
{{ bind("out", HEAD_DIM % 4 == 0 or SPLIT) }}

const VECS = {{ VECS }};
const V_ROWS = {{ V_ROWS }};  // rows of V that are accumulated in parallel
var<workgroup> new_qkv: array<vec4f, 3 * VECS>;  // the new token's q, k and v
var<workgroup> probs: array<f32, THREADS>;
var<workgroup> partial_accs: array<vec4f, THREADS>;

fn run(group: i32, tid: i32) {
    let head = group % p.num_heads;
    let split = group / p.num_heads;
    let kv_head = head / (p.num_heads / p.num_kv_heads);
    let position = positions_load(p.row);
    let d = tid % VECS * 4;
    let v_row = tid / VECS;
    let q_base = q_offset(p.row, head);
    let kv_base = (p.row * p.num_kv_heads + kv_head) * HEAD_DIM;
    let writes_cache = split == 0 && head % (p.num_heads / p.num_kv_heads) == 0;
    let gate = output_gate(q_base, d);

    var squares = vec4f();  // of q, k and v
#for u in QKV_STEPS
    let part{{ u }} = (tid + {{ u }} * THREADS) / VECS;
    let d{{ u }} = (tid + {{ u }} * THREADS) % VECS * 4;
    var new{{ u }} = vec4f();
#for x in "qkv"
#set base = "q_base" if x == "q" else "kv_base"
    if part{{ u }} == {{ loop.index0 }} {
        let raw = {{ x }}_load4({{ base }} + d{{ u }}, HEAD_DIM - d{{ u }});
        squares[{{ loop.index0 }}] += dot(raw, raw);
        new{{ u }} = {{ "raw" if x == "v" else "rope_%s(%s, d%d, position)" % (x, base, u) }};
    }
#endfor
#endfor
#if V_NORM or "norm_weight" in tensors
    squares = workgroup_sum(squares);
#endif
    let scales = inv_rms(squares.xyz) * vec3f(p.scale * query_growth(position), 1.0, 1.0);
#for u in QKV_STEPS
    if part{{ u }} < 3 {
        let value = new{{ u }} * scales[part{{ u }}];
        new_qkv[tid + {{ u }} * THREADS] = value;
        cache_store4(cache_offset(position, part{{ u }} - 1, kv_head) + d{{ u }}, select(0, 4, writes_cache && part{{ u }} > 0), value);
    }
#endfor
    workgroupBarrier();

    // The first split starts its online softmax from the new token. The others start empty.
    var row_max = LOWEST;
    var row_sum = f32(split == 0 && tid == 0);  // partial: over this thread's keys
    var acc = select(vec4f(), new_qkv[2 * VECS + tid % VECS], split == 0 && v_row == 0);
    if split == 0 {
        var qk = vec4f();
#for i in range(VECS)
        qk += new_qkv[{{ i }}] * new_qkv[{{ VECS + i }}];
#endfor
        row_max = sum4(qk);
    }
    for (var tile = max(position + 1 - p.window, 0) + split * THREADS; tile < position; tile += p.num_splits * THREADS) {
        let key = cache_offset(min(tile + tid, position - 1), 0, kv_head);
        var qk = vec4f();
#for i in range(VECS)
        qk += new_qkv[{{ i }}] * cache_load4(key + {{ 4 * i }}, 4);
#endfor
        let score = sum4(qk);
        let new_max = max(row_max, workgroup_max(vec4f(score, 0.0, 0.0, 0.0)).x);
        let alpha_prob = safe_exp(vec4f(row_max - new_max, score - new_max, 0.0, 0.0));
        probs[tid] = select(0.0, alpha_prob.y, tile + tid < position);
        row_sum = row_sum * alpha_prob.x + probs[tid];
        acc *= alpha_prob.x;
        row_max = new_max;
        workgroupBarrier();
        for (var first = v_row; first < min(THREADS, position - tile); first += 8 * V_ROWS) {
#for u in range(8)
            {
                let j = first + {{ u }} * V_ROWS;
                let value = cache_load4(cache_offset(min(tile + j, position - 1), 1, kv_head) + d, 4);
                acc += select(0.0, probs[j % THREADS], j < THREADS) * value;
            }
#endfor
        }
        workgroupBarrier();
    }

    partial_accs[tid] = acc;
    row_sum = workgroup_sum_all(vec4f(row_sum, 0.0, 0.0, 0.0));
    workgroupBarrier();
    if v_row == 0 {
        for (var i = 1; i < V_ROWS; i++) {
            acc += partial_accs[i * VECS + tid];
        }
        acc *= gate;
#if SPLIT
        out_store4(group * (PADDED_DIM + 4) + d, 4, acc);
        out_store4(group * (PADDED_DIM + 4) + PADDED_DIM, select(0, 4, tid == 0), vec4f(row_max, row_sum, 0.0, 0.0));
#else
        out_store4((p.row * p.num_heads + head) * HEAD_DIM + d, HEAD_DIM - d, acc / row_sum);
#endif
    }
}
