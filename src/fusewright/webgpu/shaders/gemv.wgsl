// out = activation(rms_norm(x) · wᵀ + bias), for a few rows of x. One grid runs up to four problems that share x.
//
// A workgroup takes BLOCK_M rows of x, and BLOCK_N rows of each of a problem's weights. Its threads split K, so that
// weights are read once, with coalesced loads. The norm's 1 / RMS is applied in the epilogue.
#from "common/tensors.wgsl" import bind with context
#from "common/weights.wgsl" import weights with context
#include "common/reduce.wgsl"
#include "common/epilogue.wgsl"
#set CHUNKS = (WIDTH + CHUNK - 1) // CHUNK
#set STEPS = (CHUNKS + THREADS - 1) // THREADS
#set UNROLLED = STEPS if STEPS * BLOCK_M * CHUNK <= 48 else 1
#set HAS_NORM = "norm_weight" in tensors
#set NUM_ACCS = NUM_WEIGHTS * BLOCK_M * BLOCK_N
#set VECTORS = (NUM_ACCS + BLOCK_M * HAS_NORM + 3) // 4
{{ bind("x", WIDTH % 4 == 0) }}
{{ bind("norm_weight", WIDTH % 4 == 0) }}

fn dot_add(a: vec4f, b: vec4f, acc: f32) -> f32 {
    return fma(a.w, b.w, fma(a.z, b.z, fma(a.y, b.y, fma(a.x, b.x, acc))));
}

// Accumulators are packed into vectors: one for each weight, row and column, and then each row's Σ x².
#macro acc_at(i)
accs{{ i // 4 }}.{{ "xyzw"[i % 4] }}
#endmacro

#for j in range(NUM_PROBLEMS)
#for wi in range(NUM_WEIGHTS)
{{ weights("w%d%d" % (j, wi)) }}
{{ bind("bias%d%d" % (j, wi)) }}
#endfor
{{ bind("out%d" % j) }}

fn gemv{{ j }}(first_row: i32, first_col: i32, tid: i32) {
#for wi in range(NUM_WEIGHTS)
    w{{ j }}{{ wi }}_prepare();
#endfor
#for v in range(VECTORS)
    var accs{{ v }} = vec4f();
#endfor
    for (var start = 0; start < {{ STEPS }}; start += {{ UNROLLED }}) {
#for u in range(UNROLLED)
        let chunk{{ u }} = (start + {{ u }}) * THREADS + tid;
#for wi in range(NUM_WEIGHTS)
#for o in range(BLOCK_N)
        let w_{{ u }}_{{ wi }}_{{ o }} = w{{ j }}{{ wi }}_chunk(min(first_col + {{ o }}, p.n{{ j }} - 1), min(chunk{{ u }}, {{ CHUNKS - 1 }}));
#endfor
#endfor
#endfor
#for u in range(UNROLLED)
        if chunk{{ u }} < {{ CHUNKS }} {
#for i in range(CHUNK // 4)
#for r in range(BLOCK_M)
            {
                let k = chunk{{ u }} * {{ CHUNK }} + {{ 4 * i }};
                let remaining = {{ 4 if WIDTH % CHUNK == 0 else WIDTH ~ " - k" }};
                var v = x_load4(min(first_row + {{ r }}, p.m - 1) * {{ WIDTH }} + k, remaining);
#if HAS_NORM
                {{ acc_at(NUM_ACCS + r) | trim }} = dot_add(v, v, {{ acc_at(NUM_ACCS + r) | trim }});
                v *= norm_weight_load4(k, remaining){{ " + %r" % NORM_OFFSET if NORM_OFFSET }};
#endif
#for wi in range(NUM_WEIGHTS)
#for o in range(BLOCK_N)
#set acc = acc_at((wi * BLOCK_M + r) * BLOCK_N + o) | trim
                {{ acc }} = dot_add(w{{ j }}{{ wi }}_quad{{ i }}(w_{{ u }}_{{ wi }}_{{ o }}), v, {{ acc }});
#endfor
#endfor
            }
#endfor
#endfor
        }
#endfor
    }
#for v in range(VECTORS)
    accs{{ v }} = workgroup_sum(accs{{ v }});
#endfor

    // Epilogue: one thread for each result.
    let row = first_row + tid / {{ BLOCK_N }};
    let col = first_col + tid % {{ BLOCK_N }};
    if tid >= {{ BLOCK_M * BLOCK_N }} || row >= p.m || col >= p.n{{ j }} {
        return;
    }
    var y = vec4f();  // one component for each weight
#for i in range(NUM_ACCS)
    if tid == {{ i % (BLOCK_M * BLOCK_N) }} { y[{{ i // (BLOCK_M * BLOCK_N) }}] = {{ acc_at(i) | trim }}; }
#endfor
#for r in range(BLOCK_M if HAS_NORM else 0)
    if row == first_row + {{ r }} { y *= inverseSqrt({{ acc_at(NUM_ACCS + r) | trim }} / {{ WIDTH }}.0 + p.eps); }
#endfor
#for wi in range(NUM_WEIGHTS) if "bias%d%d" % (j, wi) in tensors
    y[{{ wi }}] += bias{{ j }}{{ wi }}_load(p.n_offset{{ j }} + col);
#endfor
    let result = finish({{ ACTIVATION or "" }}(y){{ " * y.y" if NUM_WEIGHTS == 2 }}, row, p.n_offset{{ j }} + col).x;
    let index = row * p.out_stride{{ j }} + p.n_offset{{ j }} + col;
    out{{ j }}_store(index, result{{ " + out%d_load(index)" % j if ACCUMULATE }});
}
#endfor

fn run(group: i32, tid: i32) {
    let m_blocks = {{ "1" if BLOCK_M == 1 else "ceil_div(p.m, %d)" % BLOCK_M }};
    let block = group / m_blocks;
#for j in range(NUM_PROBLEMS) | reverse
    if block >= p.first_block{{ j }} {
        gemv{{ j }}(group % m_blocks * {{ BLOCK_M }}, (block - p.first_block{{ j }}) * {{ BLOCK_N }}, tid);
        return;
    }
#endfor
}
