// The largest key in each chunk of 32 elements.
#from "common/tensors.wgsl" import bind with context
#include "common/sort_keys.wgsl"
{{ bind("maxima") }}

fn run(group: i32, tid: i32) {
    let chunk = group * THREADS + tid;
    if chunk >= p.total_chunks {
        return;
    }
    let row = chunk / ceil_div(p.width, 32);
    let first = chunk % ceil_div(p.width, 32) * 32;
    var max_keys = vec4u();
#for i in range(0, 32, 4)
    max_keys = max(max_keys, load_keys(row, first + {{ i }}));
#endfor
    maxima[chunk] = bitcast<i32>(max(max(max_keys.x, max_keys.y), max(max_keys.z, max_keys.w)));
}
