// out[row, j] = Σ grad[row, i] · x[row, i + j − pad_left], where a row is one channel of one sample.
#from "common/tensors.wgsl" import bind with context
#include "common/reduce.wgsl"
#for name in ("x", "grad", "out")
{{ bind(name) }}
#endfor

fn run(group: i32, tid: i32) {
    let base = group / p.kernel_size * p.length;
    let shift = group % p.kernel_size - p.pad_left;
    var acc = 0.0;
    for (var i = max(-shift, 0) + tid; i < p.length - max(shift, 0); i += THREADS) {
        acc += grad_load(base + i) * x_load(base + i + shift);
    }
    let total = workgroup_sum_all(vec4f(acc, 0.0, 0.0, 0.0));
    if tid == 0 {
        out_store(group, total);
    }
}
