// out = activation(rms_norm(x) · wᵀ + bias), for a few rows of x and up to three JOBS in one grid.
//
// A workgroup takes OUTPUTS rows of each of a job's MATRICES, and ROWS rows of x. Its threads share out the
// width, so that weights are read once, in long runs. The norm scales the finished sums.
#from "common/tensors.wgsl" import bind with context
#from "common/weights.wgsl" import weights with context
#include "common/reduce.wgsl"
#include "common/functions.wgsl"
#set CHUNKS = (WIDTH + CHUNK - 1) // CHUNK
#set STEPS = (CHUNKS + THREADS - 1) // THREADS
#set UNROLLED = STEPS if STEPS * ROWS * CHUNK <= 48 else 1
#set NORMS = "gains" in tensors
#set SUMS = MATRICES * ROWS * OUTPUTS
#set VECTORS = (SUMS + ROWS * NORMS + 3) // 4
{{ bind("x", WIDTH % 4 == 0) }}
{{ bind("gains", WIDTH % 4 == 0) }}

fn add_dot(a: vec4f, b: vec4f, total: f32) -> f32 {
    return fma(a.w, b.w, fma(a.z, b.z, fma(a.y, b.y, fma(a.x, b.x, total))));
}

// The sums lie in vectors: one for each matrix, row and output, and then each row's Σ x².
#macro sum(i)
sums{{ i // 4 }}.{{ "xyzw"[i % 4] }}
#endmacro

#for j in range(JOBS)
#for m in range(MATRICES)
{{ weights("w%d%d" % (j, m)) }}
{{ bind("bias%d%d" % (j, m)) }}
#endfor
{{ bind("out%d" % j) }}

fn job{{ j }}(first_row: i32, first_output: i32, t: i32) {
#for v in range(VECTORS)
    var sums{{ v }} = vec4f();
#endfor
    for (var start = 0; start < {{ STEPS }}; start += {{ UNROLLED }}) {
#for u in range(UNROLLED)
        let wanted{{ u }} = (start + {{ u }}) * THREADS + t;
#for m in range(MATRICES)
#for o in range(OUTPUTS)
        let w_{{ u }}_{{ m }}_{{ o }} = w{{ j }}{{ m }}_chunk(min(first_output + {{ o }}, p.outputs{{ j }} - 1), min(wanted{{ u }}, {{ CHUNKS - 1 }}));
#endfor
#endfor
#endfor
#for u in range(UNROLLED)
        if wanted{{ u }} < {{ CHUNKS }} {
#for i in range(CHUNK // 4)
#for r in range(ROWS)
            {
                let column = wanted{{ u }} * {{ CHUNK }} + {{ 4 * i }};
                let left = {{ 4 if WIDTH % CHUNK == 0 else WIDTH ~ " - column" }};
                var v = x_at(min(first_row + {{ r }}, p.rows - 1) * {{ WIDTH }} + column, left);
#if NORMS
                {{ sum(SUMS + r) | trim }} = add_dot(v, v, {{ sum(SUMS + r) | trim }});
                v *= gains_at(column, left);
#endif
#for m in range(MATRICES)
#for o in range(OUTPUTS)
#set total = sum((m * ROWS + r) * OUTPUTS + o) | trim
                {{ total }} = add_dot(w{{ j }}{{ m }}_quad{{ i }}(w_{{ u }}_{{ m }}_{{ o }}), v, {{ total }});
#endfor
#endfor
            }
#endfor
#endfor
        }
#endfor
    }
#for v in range(VECTORS)
    sums{{ v }} = group_sum(sums{{ v }});
#endfor

    // One thread finishes each result.
    let row = first_row + t / {{ OUTPUTS }};
    let output = first_output + t % {{ OUTPUTS }};
    if t >= {{ ROWS * OUTPUTS }} || row >= p.rows || output >= p.outputs{{ j }} {
        return;
    }
    var y = vec4f();  // by matrix
#for i in range(SUMS)
    if t == {{ i % (ROWS * OUTPUTS) }} { y[{{ i // (ROWS * OUTPUTS) }}] = {{ sum(i) | trim }}; }
#endfor
#for r in range(ROWS if NORMS else 0)
    if row == first_row + {{ r }} { y *= inverseSqrt({{ sum(SUMS + r) | trim }} / {{ WIDTH }}.0 + p.eps); }
#endfor
#for m in range(MATRICES) if "bias%d%d" % (j, m) in tensors
    y[{{ m }}] += bias{{ j }}{{ m }}_one(p.column + output);
#endfor
    let result = {{ "silu(y).x * y.y" if ACTIVATION == "swiglu" else (ACTIVATION or "") ~ "(y).x" }};
    let place = row * p.stride{{ j }} + p.column + output;
    out{{ j }}_set(place, result{{ " + out%d_one(place)" % j if ADDS }});
}
#endfor

fn run(group: i32, t: i32) {
    let down = {{ "1" if ROWS == 1 else "ceil_div(p.rows, %d)" % ROWS }};
    let block = group / down;
#for j in range(JOBS) | reverse
    if block >= p.start{{ j }} {
        job{{ j }}(group % down * {{ ROWS }}, (block - p.start{{ j }}) * {{ OUTPUTS }}, t);
        return;
    }
#endfor
}
