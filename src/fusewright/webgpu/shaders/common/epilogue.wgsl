// What a GEMV or GEMM does to its results after the activation: see `Epilogue` in `ops/gemm.py`.
#from "common/tensors.wgsl" import bind with context
#include "common/math.wgsl"
{{ bind("factor") }}

fn finish(value: vec4f, row: i32, column: i32) -> vec4f {
    var result = value * p.scale;
#if HAS_SOFTCAP
    result = safe_tanh(result / p.softcap) * p.softcap;
#endif
#if "factor" in tensors
    result *= factor_load4(p.factor_offset + row * p.factor_stride + column, 4);
#endif
    return result;
}
