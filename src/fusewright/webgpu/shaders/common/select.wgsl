// Rank selection in a row of x, by searching the key space instead of sorting. `chunk_max.wgsl` has stored the largest
// key of each chunk of 32 in `maxima`, so a search for large elements skips most of the row.
//
// The shader defines `mass_of(keys, weighted)`: 1 for each element, or if `weighted` its unnormalised probability.
#from "common/tensors.wgsl" import bind with context
#include "common/sort_keys.wgsl"
#include "common/reduce.wgsl"
{{ bind("maxima") }}

var<private> row: i32;
var<workgroup> counts: array<i32, THREADS>;

fn num_chunks() -> i32 { return ceil_div(p.width, 32); }
fn chunk_max(chunk: i32) -> u32 { return bitcast<u32>(maxima_load(row * num_chunks() + chunk)); }

// For each of four bounds, the total mass of the elements whose key is at least that. `bounds.x` must be the lowest.
fn mass_above(bounds: vec4u, weighted: bool) -> vec4f {
    var acc = vec4f();
    for (var chunk = thread; chunk < num_chunks(); chunk += THREADS) {
        if chunk_max(chunk) >= bounds.x {
#for i in range(0, 32, 4)
            {
                let keys = load_keys(row, 32 * chunk + {{ i }});
                let masses = select(vec4f(), mass_of(keys, weighted), keys != vec4u());
#for j in range(4)
                acc += select(vec4f(), vec4f(masses[{{ j }}]), vec4u(keys[{{ j }}]) >= bounds);
#endfor
            }
#endfor
        }
    }
    return workgroup_sum(acc);
}

struct Threshold {
    key: u32,
    mass: f32,  // of the elements with a larger key
}

// A 5-ary search for the key at which the mass, summed from `max_key` down to `min_key`, first exceeds `target_mass`.
fn search(target_mass: f32, weighted: bool, min_key: u32, max_key: u32) -> Threshold {
    var low = min_key;
    var high = max_key;
    var mass = 0.0;
    for (var round = 0; round < 14; round++) {  // 5¹⁴ > 2³²
        let bounds = low + min(((high - low) / 5u + 1u) * vec4u(1u, 2u, 3u, 4u), vec4u(high - low));
        let masses = mass_above(bounds, weighted);
        for (var j = 0; j < 4; j++) {
            if masses[j] > target_mass {
                low = bounds[j];
            } else if bounds[j] > low && bounds[j] <= high {
                high = bounds[j] - 1u;
                mass = masses[j];
            }
        }
    }
    return Threshold(low, mass);
}

// This thread's contiguous range of chunks, for work that must go in index order.
fn thread_chunks() -> vec2i {
    return min(vec2i(thread, thread + 1) * ceil_div(num_chunks(), THREADS), vec2i(num_chunks()));
}

// An exclusive scan: the number of keys from `low` to `high` in the chunks of all earlier threads.
fn exclusive_count(low: u32, high: u32) -> i32 {
    var count = 0;
    for (var chunk = thread_chunks().x; chunk < thread_chunks().y; chunk++) {
        if chunk_max(chunk) >= low {
            for (var i = 0; i < 32; i += 4) {
                let keys = load_keys(row, 32 * chunk + i);
                count += dot(vec4i((keys >= vec4u(low)) & (keys <= vec4u(high))), vec4i(1));
            }
        }
    }
    counts[thread] = count;
    for (var stride = 1; stride < THREADS; stride *= 2) {
        workgroupBarrier();
        let prefix = select(0, counts[max(thread - stride, 0)], thread >= stride);
        workgroupBarrier();
        counts[thread] += prefix;
    }
    return counts[thread] - count;
}
