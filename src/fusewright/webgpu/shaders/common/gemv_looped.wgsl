// The dot products of `gemv.wgsl`, for one row of x and quantised weights.
//
// A block of x is seven times the size of a block of 4-bit weights, so a thread keeps it in registers for many rows,
// and ROW_LANES neighbours load the same one. The rows are a loop, with sums in workgroup memory, because a dispatch
// must fetch its code again: on an H100, eight unrolled rows cost it 7 µs more than two.
#set K_THREADS = THREADS // ROW_LANES
#set NUM_SUMS = NUM_WEIGHTS * BLOCK_N + HAS_NORM
#set STRIDE = K_THREADS + 8
#set DEPTH = 2 // NUM_WEIGHTS

// Each thread's part of each weight's results, and then of Σ x².
var<workgroup> sums: array<f32, {{ NUM_SUMS * STRIDE }}>;

// Leaves eight parts of each sum.
fn reduce_sums(tid: u32) {
    workgroupBarrier();
    for (var task = tid; task < {{ NUM_SUMS * 8 }}u; task += u32(THREADS)) {
        let first = task / 8u * {{ STRIDE }}u + task % 8u;
        var sum = 0.0;
        for (var i = 0u; i < {{ K_THREADS }}u; i += 8u) {
            sum += sums[first + i];
        }
        sums[first] = sum;
    }
    workgroupBarrier();
}

fn total(index: u32) -> f32 {
    var sum = 0.0;
    for (var i = 0u; i < 8u; i++) {
        sum += sums[index * {{ STRIDE }}u + i];
    }
    return sum;
}

#for j in range(NUM_PROBLEMS)
fn dots{{ j }}(first_row: i32, first_col: i32, tid: i32) -> vec4f {
    let row_lane = i32(u32(tid) % {{ ROW_LANES }}u);
    let k_lane = i32(u32(tid) / {{ ROW_LANES }}u);
    let last_col = min(first_col + {{ BLOCK_N }}, p.n{{ j }}) - 1;
    for (var o = row_lane; o < {{ NUM_WEIGHTS * BLOCK_N }}; o += {{ ROW_LANES }}) {
        sums[o * {{ STRIDE }} + k_lane] = 0.0;
    }
    var squares = vec4f();
    for (var c = k_lane; c < {{ CHUNKS }}; c += {{ K_THREADS }}) {
#for wi in range(NUM_WEIGHTS)
#for d in range(DEPTH)
        var next{{ wi }}_{{ d }} = w{{ j }}{{ wi }}_chunk(min(first_col + row_lane + {{ d * ROW_LANES }}, last_col), c);
#endfor
#endfor
        var x_block: array<vec4f, 8>;
#for i in range(8)
#set place = "c * 32 + %d, %s" % (4 * i, 4 if WIDTH % 32 == 0 else "%d - c * 32" % (WIDTH - 4 * i))
        x_block[{{ i }}] = x_load4({{ place }});
#if HAS_NORM
        squares = fma(x_block[{{ i }}], x_block[{{ i }}], squares);
        x_block[{{ i }}] *= norm_weight_load4({{ place }}){{ " + %r" % NORM_OFFSET if NORM_OFFSET }};
#endif
#endfor
        let x_sums = vec2f(
            sum4(x_block[0] + x_block[1] + x_block[2] + x_block[3]),
            sum4(x_block[4] + x_block[5] + x_block[6] + x_block[7]),
        );
        // Two blocks are multiplied while the next two load.
        for (var o = row_lane; first_col + o <= last_col; o += {{ DEPTH * ROW_LANES }}) {
#for wi in range(NUM_WEIGHTS)
#for d in range(DEPTH)
            let chunk{{ wi }}_{{ d }} = next{{ wi }}_{{ d }};
            next{{ wi }}_{{ d }} = w{{ j }}{{ wi }}_chunk(min(first_col + o + {{ (DEPTH + d) * ROW_LANES }}, last_col), c);
#endfor
#endfor
#for wi in range(NUM_WEIGHTS)
#for d in range(DEPTH)
            sums[(o + {{ wi * BLOCK_N + d * ROW_LANES }}) * {{ STRIDE }} + k_lane] += w{{ j }}{{ wi }}_dot(chunk{{ wi }}_{{ d }}, x_block, x_sums);
#endfor
#endfor
        }
    }
#if HAS_NORM
    if row_lane == 0 {
        sums[{{ (NUM_SUMS - 1) * STRIDE }} + k_lane] = sum4(squares);
    }
#endif
    reduce_sums(u32(tid));
    var y = vec4f();
    if tid < {{ BLOCK_N }} {
#for wi in range(NUM_WEIGHTS)
        y[{{ wi }}] = total(u32(tid) + {{ wi * BLOCK_N }}u);
#endfor
#if HAS_NORM
        y *= inverseSqrt(total({{ NUM_SUMS - 1 }}u) / {{ WIDTH }}.0 + p.eps);
#endif
    }
    return y;
}
#endfor
