// The largest key in each chunk of 32 elements.
//
// `masks`, if bound, has a word for each chunk. An element whose bit is clear first becomes -inf, in place, unless it is
// NaN or +inf, which `sample.wgsl` must still find.
#from "common/tensors.wgsl" import bind with context
#include "common/sort_keys.wgsl"
{{ bind("maxima") }}
{{ bind("masks") }}

#if "masks" in tensors
fn apply_mask(row: i32, column: i32, bits: u32) {
    let index = row * p.width + column;
    let raw = x_load4(index, p.width - column);
    let keep = ((vec4u(bits) & vec4u(1u, 2u, 4u, 8u)) != vec4u()) | (to_keys(raw) >= vec4u(KEY_OF_INFINITY));
    let minus_infinity = bitcast<f32>(p.nan ^ 0x80400000u);  // which WGSL refuses as a constant
    x_store4(index, p.width - column, select(vec4f(minus_infinity), raw, keep));
}
#endif

fn run(group: i32, tid: i32) {
    let chunk = group * THREADS + tid;
    if chunk >= p.total_chunks {
        return;
    }
    let row = chunk / ceil_div(p.width, 32);
    let first = chunk % ceil_div(p.width, 32) * 32;
    var max_keys = vec4u();
#for i in range(0, 32, 4)
#if "masks" in tensors
    apply_mask(row, first + {{ i }}, bitcast<u32>(masks_load(chunk)) >> {{ i }}u);
#endif
    max_keys = max(max_keys, load_keys(row, first + {{ i }}));
#endfor
    maxima[chunk] = bitcast<i32>(max(max(max_keys.x, max_keys.y), max(max_keys.z, max_keys.w)));
}
