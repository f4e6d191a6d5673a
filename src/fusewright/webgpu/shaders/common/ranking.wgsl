// Finding entries of a row of x by their rank, without sorting it. `survey` has left the highest key of each
// chunk of 32 in `peaks`, so that a search for high entries passes over most of the row.
#from "common/tensors.wgsl" import bind with context
#include "common/keys.wgsl"
#include "common/reduce.wgsl"
{{ bind("peaks") }}

var<private> row: i32;
var<workgroup> counts: array<i32, THREADS>;

fn chunks() -> i32 { return ceil_div(p.width, 32); }
fn peak_of(chunk: i32) -> u32 { return bitcast<u32>(peaks_one(row * chunks() + chunk)); }

// For each of four keys, the sum of `worth` over the entries from it up. The first key must be the lowest.
fn measure(bounds: vec4u, by_weight: bool) -> vec4f {
    var total = vec4f();
    for (var chunk = thread; chunk < chunks(); chunk += THREADS) {
        if peak_of(chunk) >= bounds.x {
#for i in range(0, 32, 4)
            {
                let keys = keys_at(row, 32 * chunk + {{ i }});
                let amounts = select(vec4f(), worth(keys, by_weight), keys != vec4u());
#for j in range(4)
                total += select(vec4f(), vec4f(amounts[{{ j }}]), vec4u(keys[{{ j }}]) >= bounds);
#endfor
            }
#endfor
        }
    }
    return group_sum(total);
}

struct Found {
    key: u32,
    above: f32,  // the measure of the entries with a higher key
}

// Going down from `highest` to `lowest`, the key at which the measure first exceeds `goal`.
fn locate(goal: f32, by_weight: bool, lowest: u32, highest: u32) -> Found {
    var low = lowest;
    var high = highest;
    var above = 0.0;
    for (var round = 0; round < 14; round++) {  // 5¹⁴ > 2³²
        let bounds = low + min(((high - low) / 5u + 1u) * vec4u(1u, 2u, 3u, 4u), vec4u(high - low));
        let measures = measure(bounds, by_weight);
        for (var j = 0; j < 4; j++) {
            if measures[j] > goal {
                low = bounds[j];
            } else if bounds[j] > low && bounds[j] <= high {
                high = bounds[j] - 1u;
                above = measures[j];
            }
        }
    }
    return Found(low, above);
}

// For work in index order, each thread has a stretch of the chunks.
fn own_chunks() -> vec2i {
    return min(vec2i(thread, thread + 1) * ceil_div(chunks(), THREADS), vec2i(chunks()));
}

// How many entries with a key from `low` to `high` lie in the stretches before this thread's.
fn count_before(low: u32, high: u32) -> i32 {
    var count = 0;
    for (var chunk = own_chunks().x; chunk < own_chunks().y; chunk++) {
        if peak_of(chunk) >= low {
            for (var i = 0; i < 32; i += 4) {
                let keys = keys_at(row, 32 * chunk + i);
                count += dot(vec4i((keys >= vec4u(low)) & (keys <= vec4u(high))), vec4i(1));
            }
        }
    }
    counts[thread] = count;
    for (var step = 1; step < THREADS; step *= 2) {
        workgroupBarrier();
        let earlier = select(0, counts[max(thread - step, 0)], thread >= step);
        workgroupBarrier();
        counts[thread] += earlier;
    }
    return counts[thread] - count;
}
