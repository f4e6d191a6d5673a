// The end of a GEMM: four results of a row get their bias, activation and epilogue, and are stored.
#from "common/tensors.wgsl" import bind with context
#include "common/epilogue.wgsl"
{{ bind("bias") }}
{{ bind("out", ALIGNED_OUT) }}

fn store_result(batch: i32, row: i32, column: i32, acc: vec4f) {
    let remaining = p.n - column;
    if row < p.m && remaining > 0 {
        let index = (batch * p.m + row) * p.out_stride + p.n_offset + column;
        let activated = {{ ACTIVATION or "" }}(acc{{ " + bias_load4(p.n_offset + column, remaining)" if "bias" in tensors }});
        let result = finish(activated, row, p.n_offset + column);
        out_store4(index, remaining, result{{ " + out_load4(index, remaining)" if ACCUMULATE }});
    }
}
