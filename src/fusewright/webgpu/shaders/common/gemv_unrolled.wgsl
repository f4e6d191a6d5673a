// The dot products of `gemv.wgsl`, with an accumulator in a register for each.
#include "common/reduce.wgsl"
#set STEPS = (CHUNKS + THREADS - 1) // THREADS
#set UNROLLED = STEPS if STEPS * BLOCK_M * CHUNK <= 48 else 1
#set NUM_ACCS = NUM_WEIGHTS * BLOCK_M * BLOCK_N
#set VECTORS = (NUM_ACCS + BLOCK_M * HAS_NORM + 3) // 4

// Accumulators are packed into vectors: one for each weight, row and column, and then each row's Σ x².
#macro acc_at(i)
accs{{ i // 4 }}.{{ "xyzw"[i % 4] }}
#endmacro

#for j in range(NUM_PROBLEMS)
fn dots{{ j }}(first_row: i32, first_col: i32, tid: i32) -> vec4f {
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

    var y = vec4f();
#for i in range(NUM_ACCS)
    if tid == {{ i % (BLOCK_M * BLOCK_N) }} { y[{{ i // (BLOCK_M * BLOCK_N) }}] = {{ acc_at(i) | trim }}; }
#endfor
#for r in range(BLOCK_M if HAS_NORM else 0)
    if tid / {{ BLOCK_N }} == {{ r }} { y *= inverseSqrt({{ acc_at(NUM_ACCS + r) | trim }} / {{ WIDTH }}.0 + p.eps); }
#endfor
    return y;
}
#endfor
