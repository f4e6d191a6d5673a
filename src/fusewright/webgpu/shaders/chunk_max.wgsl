// The largest key in each chunk of 32 elements. When SAMPLING, the repetition penalty is first applied in place.
#from "common/tensors.wgsl" import bind with context
#include "common/sort_keys.wgsl"
#for name in ("maxima", "seen", "sampling_params")
{{ bind(name) }}
#endfor

fn run(group: i32, tid: i32) {
    let chunk = group * THREADS + tid;
    if chunk >= p.total_chunks {
        return;
    }
    let row = chunk / ceil_div(p.width, 32);
    let first = chunk % ceil_div(p.width, 32) * 32;
#if SAMPLING
    let penalty = sampling_params_load(4 * row + 3);
    let repeated = bitcast<u32>(seen_load(chunk));
    if repeated != 0u && penalty != 1.0 {
        for (var i = 0; i < 32; i += 4) {
            let v = x_load4(row * p.width + first + i, p.width - first - i);
            let hit = ((vec4u(repeated) >> vec4u(i + LANES)) & vec4u(1u)) == vec4u(1u);
            let penalized = select(v / penalty, v * penalty, v < vec4f());
            x_store4(row * p.width + first + i, p.width - first - i, select(v, penalized, hit));
        }
    }
#endif
    var max_keys = vec4u();
#for i in range(0, 32, 4)
    max_keys = max(max_keys, load_keys(row, first + {{ i }}));
#endfor
    maxima[chunk] = bitcast<i32>(max(max(max_keys.x, max_keys.y), max(max_keys.z, max_keys.w)));
}
