// out = activation(rms_norm(x) · wᵀ + bias), for a few rows of x. One grid runs up to four problems that share x.
//
// A workgroup takes BLOCK_M rows of x, and BLOCK_N rows of each of a problem's weights. Its threads split K, so that
// weights are read once, with coalesced loads. The norm's 1 / RMS is applied to the sums.
#from "common/tensors.wgsl" import bind with context
#from "common/weights.wgsl" import weights with context
#include "common/epilogue.wgsl"
#set CHUNKS = (WIDTH + CHUNK - 1) // CHUNK
#set HAS_NORM = "norm_weight" in tensors
{{ bind("x", WIDTH % 4 == 0) }}
{{ bind("norm_weight", WIDTH % 4 == 0) }}

// `dots0` and so on give thread t < BLOCK_M · BLOCK_N result t of the block, with a component for each weight.
#include "common/gemv_staged.wgsl" if STAGED else "common/gemv_unrolled.wgsl"

#for j in range(NUM_PROBLEMS)
#for wi in range(NUM_WEIGHTS)
{{ weights("w%d%d" % (j, wi)) }}
{{ bind("bias%d%d" % (j, wi)) }}
#endfor
{{ bind("out%d" % j) }}

fn gemv{{ j }}(first_row: i32, first_col: i32, tid: i32) {
#for wi in range(NUM_WEIGHTS)
    w{{ j }}{{ wi }}_prepare();
#endfor
    var y = dots{{ j }}(first_row, first_col, tid);
    let row = first_row + tid / {{ BLOCK_N }};
    let col = first_col + tid % {{ BLOCK_N }};
    if tid >= {{ BLOCK_M * BLOCK_N }} || row >= p.m || col >= p.n{{ j }} {
        return;
    }
#for wi in range(NUM_WEIGHTS) if "bias%d%d" % (j, wi) in tensors
    y[{{ wi }}] += bias{{ j }}{{ wi }}_load(p.n_offset{{ j }} + col);
#endfor
    let result = finish({{ ACTIVATION or "" }}(y){{ " * y.y" if NUM_WEIGHTS == 2 }}, row, p.n_offset{{ j }} + col).x;
    let index = row * p.out_stride{{ j }} + p.n_offset{{ j }} + col;
    out{{ j }}_store(index, result{{ " + out%d_load(index)" % j if ACCUMULATE }});
}
#endfor

fn run(group: i32, tid: i32) {
    let m_blocks = {{ "1" if BLOCK_M == 1 else "ceil_div(p.m, %d)" % BLOCK_M }};
    let block = group / m_blocks;
#for j in range(NUM_PROBLEMS) | reverse
    if block >= p.first_block{{ j }} {
        gemv{{ j }}(group % m_blocks * {{ BLOCK_M }}, (block - p.first_block{{ j }}) * {{ BLOCK_N }}, tid);
        return;
    }
#endfor
}
