// The dot products of `gemv.wgsl`, for one row of x and quantised weights.
//
// A block of x is seven times the size of a block of 4-bit weights, and threads that load neighbouring blocks of it
// do not coalesce. So the workgroup stages x in workgroup memory, TILE blocks at a time. K_THREADS threads share
// THREAD_ROWS rows of each weight, and load their next blocks while they multiply these. K is a loop, because every
// dispatch fetches its code again: on an H100, eight unrolled blocks cost it 7 µs more than two.
#include "common/reduce.wgsl"
#set THREAD_ROWS = BLOCK_N * K_THREADS // THREADS

// A block's eight quads, and then the sums of its two halves. The odd stride avoids bank conflicts.
var<workgroup> x_tile: array<array<vec4f, 9>, {{ TILE }}>;
var<workgroup> sums: array<array<f32, {{ K_THREADS + 1 }}>, {{ NUM_WEIGHTS * BLOCK_N }}>;

// Returns this thread's part of Σ x². Columns past the end of x become 0.
fn stage_x(first_block: u32, tid: u32) -> f32 {
    var squares = 0.0;
    workgroupBarrier();
#for u in range(TILE * 8 // THREADS)
    {
        let quad = tid + {{ u * THREADS }}u;
        let k = i32(first_block * 32u + quad * 4u);
        var value = x_load4(k, {{ WIDTH }} - k);
#if HAS_NORM
        squares = dot_add(value, value, squares);
        value *= norm_weight_load4(k, {{ WIDTH }} - k){{ " + %r" % NORM_OFFSET if NORM_OFFSET }};
#endif
        x_tile[quad / 8u][quad % 8u] = value;
    }
#endfor
    workgroupBarrier();
    if tid < {{ TILE }}u {
        let x = x_tile[tid];
        x_tile[tid][8] = vec4f(sum4(x[0] + x[1] + x[2] + x[3]), sum4(x[4] + x[5] + x[6] + x[7]), 0.0, 0.0);
    }
    workgroupBarrier();
    return squares;
}

#macro for_each_row()
#for wi in range(NUM_WEIGHTS)
#for r in range(THREAD_ROWS)
{{ caller(wi, r, "%d_%d" % (wi, r)) }}
#endfor
#endfor
#endmacro

#for j in range(NUM_PROBLEMS)
fn dots{{ j }}(first_row: i32, first_col: i32, tid: i32) -> vec4f {
    let k_lane = u32(tid) % {{ K_THREADS }}u;
    let row = i32(u32(tid) / {{ K_THREADS }}u) * {{ THREAD_ROWS }};
#call(wi, r, id) for_each_row()
    let row{{ id }} = min(first_col + row + {{ r }}, p.n{{ j }} - 1);
    var next{{ id }} = w{{ j }}{{ wi }}_chunk(row{{ id }}, i32(min(k_lane, {{ CHUNKS - 1 }}u)));
    var acc{{ id }} = 0.0;
#endcall
    var squares = 0.0;
    for (var first = 0u; first < {{ CHUNKS }}u; first += {{ K_THREADS }}u) {
        if first % {{ TILE }}u == 0u {
            squares += stage_x(first, u32(tid));
        }
        // The last step loads a block again, which costs less than a branch.
#call(wi, r, id) for_each_row()
        let chunk{{ id }} = next{{ id }};
        next{{ id }} = w{{ j }}{{ wi }}_chunk(row{{ id }}, i32(min(first + {{ K_THREADS }}u + k_lane, {{ CHUNKS - 1 }}u)));
#endcall
        let x = x_tile[first % {{ TILE }}u + k_lane];
#call(wi, r, id) for_each_row()
        acc{{ id }} += w{{ j }}{{ wi }}_dot(chunk{{ id }}, array(x[0], x[1], x[2], x[3], x[4], x[5], x[6], x[7]), x[8].xy);
#endcall
    }
#call(wi, r, id) for_each_row()
    sums[row + {{ wi * BLOCK_N + r }}][k_lane] = acc{{ id }};
#endcall
    let scale = {{ "inverseSqrt(workgroup_sum(vec4f(squares, 0.0, 0.0, 0.0)).x / %d.0 + p.eps)" % WIDTH if HAS_NORM else "1.0" }};
    workgroupBarrier();
    var y = vec4f();
    if tid < {{ BLOCK_N }} {
        for (var i = 0; i < {{ K_THREADS }}; i++) {
#for wi in range(NUM_WEIGHTS)
            y[{{ wi }}] += sums[tid + {{ wi * BLOCK_N }}][i];
#endfor
        }
    }
    return y * scale;
}
#endfor
