// The highest key in each chunk of 32 entries. The sampler's repetition penalty is applied first, in place.
#from "common/tensors.wgsl" import bind with context
#include "common/keys.wgsl"
#for name in ("peaks", "seen", "settings")
{{ bind(name) }}
#endfor

fn run(group: i32, t: i32) {
    let chunk = group * THREADS + t;
    if chunk >= p.chunks {
        return;
    }
    let row = chunk / ceil_div(p.width, 32);
    let first = chunk % ceil_div(p.width, 32) * 32;
#if SAMPLING
    let penalty = settings_one(4 * row + 3);
    let repeated = bitcast<u32>(seen_one(chunk));
    if repeated != 0u && penalty != 1.0 {
        for (var i = 0; i < 32; i += 4) {
            let v = x_at(row * p.width + first + i, p.width - first - i);
            let hit = ((vec4u(repeated) >> vec4u(i + LANES)) & vec4u(1u)) == vec4u(1u);
            let lowered = select(v / penalty, v * penalty, v < vec4f());
            x_put(row * p.width + first + i, p.width - first - i, select(v, lowered, hit));
        }
    }
#endif
    var highest = vec4u();
#for i in range(0, 32, 4)
    highest = max(highest, keys_at(row, first + {{ i }}));
#endfor
    peaks[chunk] = bitcast<i32>(max(max(highest.x, highest.y), max(highest.z, highest.w)));
}
