// Adds the partial products of a split-K GEMM, and stores the sums as `matmul.wgsl` would. A thread takes four columns.
#from "common/tensors.wgsl" import bind with context
#include "common/gemm_store.wgsl"
{{ bind("partials", ALIGNED_OUT) }}

fn run(group: i32, tid: i32) {
    let row = (group * THREADS + tid) / ceil_div(p.n, 4);
    let column = (group * THREADS + tid) % ceil_div(p.n, 4) * 4;
    var acc = vec4f();
    for (var split = 0; split < p.splits; split++) {
        acc += partials_load4((split * p.m + row) * p.n + column, 4);
    }
    store_result(0, row, column, acc);
}
