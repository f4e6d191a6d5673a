// Shared by the three attention shaders. A workgroup owns 64 queries or 64 keys, and loops over tiles of 64 of the
// other kind. Each thread holds 4 × 4 scores, as a matrix with one column for each of its rows.
//
// Every GEMM is staged through the same 16 KiB of workgroup memory, with a block_k of 32, so any head_dim fits the
// default limits.
#from "common/tensors.wgsl" import bind with context
#include "common/math.wgsl"
#for name in ("q", "k", "v", "grad")
{{ bind(name, ALIGNED) }}
#endfor
{{ bind("mask") }}

const HEAD_DIM = {{ HEAD_DIM }};
#set K_UNROLL = [UNROLL, 8] | min
const K_UNROLL = {{ K_UNROLL }};
// 32 lines of operand A and 32 of operand B, of 16 vectors each. The arrays are nested, so that the constant indices
// of an unrolled step need no bounds check.
var<workgroup> smem: array<array<array<vec4f, 16>, K_UNROLL>, 64 / K_UNROLL>;

fn smem_store(line: i32, column: i32, value: vec4f) { smem[line / K_UNROLL][line % K_UNROLL][column] = value; }

// The position of this thread's 4 × 4 tile. A warp covers 4 × 8 of them.
fn thread_row() -> i32 { return thread / 64 * 4 + thread % 32 / 8; }
fn thread_col() -> i32 { return thread / 32 % 2 * 8 + thread % 8; }

fn mma(init: mat4x4f) -> mat4x4f {
    var acc = init;
    workgroupBarrier();
    for (var step = 0; step < 32 / K_UNROLL; step++) {
#for kk in range(K_UNROLL)
        {
            let a = smem[step][{{ kk }}][thread_row()];
            let b = smem[32 / K_UNROLL + step][{{ kk }}][thread_col()];
#for i in range(4)
            acc[{{ i }}] = fma(vec4f(a[{{ i }}]), b, acc[{{ i }}]);
#endfor
        }
#endfor
    }
    workgroupBarrier();
    return acc;
}

// Rows of one head: the offset of the first, their stride, and how many are in bounds.
struct TileRows {
    base: i32,
    stride: i32,
    count: i32,
}

#for name in ("q", "k", "v", "grad", "out", "grad_q", "grad_k", "grad_v") if name in tensors
fn rows_{{ name }}(batch: i32, head: i32, first: i32) -> TileRows {
    let base = p.{{ name }}_offset + batch * p.{{ name }}_batch_stride
        + head * p.{{ name }}_head_stride + first * p.{{ name }}_row_stride;
    return TileRows(base, p.{{ name }}_row_stride, p.{{ "seqlen_k" if name[-1] in "kv" else "seqlen_q" }} - first);
}

fn load_{{ name }}(rows: TileRows, i: i32, d: i32) -> vec4f {
    return {{ name }}_load4(rows.base + i * rows.stride + d, select(0, HEAD_DIM - d, i < rows.count));
}

#if tensors[name].writable
// Stores this thread's rows, each times its scale, for the 64 columns from `first` on.
fn store_{{ name }}(rows: TileRows, first: i32, acc: mat4x4f, scales: vec4f) {
    let d = first + 4 * thread_col();
#for r in range(4)
    if 4 * thread_row() + {{ r }} < rows.count {
        {{ name }}_store4(rows.base + (4 * thread_row() + {{ r }}) * rows.stride + d, HEAD_DIM - d, acc[{{ r }}] * scales[{{ r }}]);
    }
#endfor
}
#else
// init + probs · rows, for the 64 columns from `first` on.
fn gemm_{{ name }}(init: mat4x4f, probs: mat4x4f, rows: TileRows, first: i32) -> mat4x4f {
    var acc = init;
    let transposed = transpose(probs);
    for (var half = 0; half < 2; half++) {
#for start in (0, 256)
        {
            let i = {{ start }} + thread;
            smem_store(32 + i / 16, i % 16, load_{{ name }}(rows, 32 * half + i / 16, first + i % 16 * 4));
        }
#endfor
        if thread_col() / 8 == half {
#for j in range(4)
            smem_store(thread_col() % 8 * 4 + {{ j }}, thread_row(), transposed[{{ j }}]);
#endfor
        }
        acc = mma(acc);
    }
    return acc;
}
#endif
#endfor

// a · bᵀ for two tiles of 64 rows. Half of the threads load each operand.
#for a, b in (("q", "k"), ("k", "q"), ("grad", "v"), ("v", "grad")) if a in tensors and b in tensors
fn {{ a }}_dot_{{ b }}(a_rows: TileRows, b_rows: TileRows) -> mat4x4f {
    let column = thread % 128 / 64 * 8 + thread % 8;
    let kk = thread / 8 % 8 * 4;
    var acc = mat4x4f();
    for (var first = 0; first < HEAD_DIM; first += 32) {
        var fragment: mat4x4f;
        if thread < 128 {
            fragment = mat4x4f({% for j in range(4) %}load_{{ a }}(a_rows, 4 * column + {{ j }}, first + kk), {% endfor %});
        } else {
            fragment = mat4x4f({% for j in range(4) %}load_{{ b }}(b_rows, 4 * column + {{ j }}, first + kk), {% endfor %});
        }
        fragment = transpose(fragment);
#for j in range(4)
        smem_store(thread / 128 * 32 + kk + {{ j }}, column, fragment[{{ j }}]);
#endfor
        acc = mma(acc);
    }
    return acc;
}
#endfor

struct Scores {
    value: vec4f,
    softcap_grad: vec4f,  // 1 without a softcap
    visible: vec4<bool>,
    dropout: vec4f,  // 0 if dropped, and else 1 / (1 − p)
}

// Four scores, of queries i and keys j. Each query attends to the keys in [start, end).
fn compute_scores(qk: vec4f, batch: i32, head: i32, i: vec4i, j: vec4i, start: vec4i, end: vec4i) -> Scores {
    var s = Scores(qk * p.scale, vec4f(1.0), (j >= start) & (j < end), vec4f(1.0));
#if HAS_SOFTCAP
    let tanh_value = safe_tanh(s.value / p.softcap);
    s.value = tanh_value * p.softcap;
    s.softcap_grad = 1.0 - tanh_value * tanh_value;
#endif
#if "mask" in tensors
    let at = batch * p.mask_stride0 + head * p.mask_stride1 + i * p.mask_stride2 + j * p.mask_stride3;
    let mask_values = vec4f(mask_load(at.x), mask_load(at.y), mask_load(at.z), mask_load(at.w));
#if tensors["mask"].dtype == "bool"
    s.visible &= mask_values != vec4f();
#else
    s.visible &= !is_minus_infinity(mask_values);
    s.value += mask_values;
#endif
#endif
#if HAS_DROPOUT
    let row = vec4u((batch * p.num_heads + head) * p.seqlen_q + i);
    let key = fmix32(fmix32(row ^ vec4u(bitcast<u32>(p.seed0))) + bitcast<u32>(p.seed1));
    let keep = vec4i(fmix32(key + vec4u(j) * 0x9e3779b9u) >> vec4u(8u)) >= vec4i(p.dropout_threshold);
    s.dropout = select(vec4f(), vec4f(p.dropout_scale), keep);
#endif
    return s;
}
