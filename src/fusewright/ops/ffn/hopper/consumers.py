"""The consumer warpgroups, for 16 bits and for float32. The arithmetic is that of `ffn_kernel`.

Consumer i of program p takes the token tiles p + i·programs, and so on in rounds.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import (
    fence_async_shared,
    mbarrier,
    tma,
    warpgroup_mma,
    warpgroup_mma_wait,
)

from fusewright.ops.common.activations import activate_biased
from fusewright.ops.dropout_add.kernels import apply_dropout
from fusewright.ops.ffn.hopper.ring import (
    Buffer,
    Descriptor,
    acquire,
    new_barriers,
    release,
    tma_load,
    tma_store,
)
from fusewright.ops.ffn.operands import as_operand, split_left
from fusewright.ops.ffn.tiles import drop_activations
from fusewright.ops.ffn.weights import vector_pointers
from fusewright.runtime.language import Block, Constants, Pointer, Scalar

WIDTH = gl.constexpr(128)  # of x and the output, padded with zeros
TILE_M = gl.constexpr(64)  # one warpgroup's tokens
_ROWS = gl.constexpr(gl.NVMMADistributedLayout([3, 0], [4, 1], [16, WIDTH.value, 16]))  # a tile of x or out


@gluon.jit
def consume(
    args: gl.tuple, CONSUMER: gl.constexpr, SKIP: gl.constexpr, B2_STRIDE: gl.constexpr, SHAPE: Constants,
    CFG: Constants, ACT: Constants,
) -> None:  # fmt: skip
    """Tiles of x alternate between two buffers, and a tile's output leaves through the same buffer."""
    x, b1, b2, residual, seed, act_seed, out, w1_ring, w2_ring, M, threshold, scale, act_dropout = args
    ACTS: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [4, 1], [16, CFG.block_n, 16])
    x_tiles, loaded = gl.allocate_shared_memory(x.dtype, [2, TILE_M, WIDTH], x.layout), new_barriers(2, 1)
    first_tile, num_tiles, stride = schedule(CONSUMER, M, CFG)
    _fetch(x, first_tile, num_tiles, x_tiles.index(0), loaded.index(0))
    cols = gl.arange(0, WIDTH, gl.SliceLayout(0, _ROWS))
    step, turn = 0, 0
    for tile in range(first_tile, num_tiles, stride):
        x_tile, rows = x_tiles.index(turn & 1), _rows(tile, _ROWS)
        acc = gl.zeros((TILE_M, WIDTH), gl.float32, _ROWS)
        acc += _load_bias(b2, cols, B2_STRIDE, SHAPE.out_features)
        mbarrier.wait(loaded.index(turn & 1), turn >> 1 & 1)
        if seed is None:
            acc += x_tile.load(_ROWS) if SKIP else _load_rows(residual, rows, cols, M, SHAPE.out_features)
        for start in range(0, SHAPE.intermediate_size, CFG.block_n):
            offs_n = start + gl.arange(0, CFG.block_n, gl.SliceLayout(0, ACTS))
            bias = _load_bias(b1, offs_n, SHAPE.b1_stride, SHAPE.intermediate_size)
            act = gl.zeros((TILE_M, CFG.block_n), gl.float32, ACTS)
            act = warpgroup_mma(x_tile, acquire(w1_ring, step)[0].permute((1, 0)), act, use_acc=False)
            release(w1_ring, step)
            act = activate_biased(act, bias, ACT)
            act = drop_activations(act, act_seed, _rows(tile, ACTS)[:, None], offs_n[None, :], act_dropout)
            operand = _as_left(act.to(x.dtype), _ROWS)
            acc = warpgroup_mma(operand, acquire(w2_ring, step)[0].permute((1, 0)), acc)
            release(w2_ring, step)
            if start == 0:  # by now the last output has left the other buffer
                tma.store_wait(0)
                _fetch(x, tile + stride, num_tiles, x_tiles.index(~turn & 1), loaded.index(~turn & 1))
            step += 1
        if seed is not None:
            acc = apply_dropout(acc, seed, rows, cols, threshold, scale)
            acc += x_tile.load(_ROWS) if SKIP else _load_rows(residual, rows, cols, M, SHAPE.out_features)
        if residual is not None and residual.dtype.element_ty == gl.float32:  # too large for the buffer
            _store_rows(out, rows, cols, M, SHAPE.out_features, acc)
        else:
            x_tile.store(acc.to(x.dtype))
            fence_async_shared()
            tma_store(out, [tile * TILE_M, 0], x_tile)
        turn += 1
    _sit_out(w1_ring, w2_ring, step, M, SHAPE, CFG)
    tma.store_wait(0)


@gluon.jit
def consume_split(
    args: gl.tuple, CONSUMER: gl.constexpr, SKIP: gl.constexpr, B2_STRIDE: gl.constexpr, SHAPE: Constants,
    CFG: Constants, ACT: Constants,
) -> None:  # fmt: skip
    """Of x's two terms, one stays in registers and the other in shared memory."""
    x, vectors, b2, residual, seed, act_seed, out, w1_ring, w2_ring, M, threshold, scale, act_dropout = args
    ACTS: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [4, 1], [16, CFG.block_n, 16])
    x_lo = gl.allocate_shared_memory(gl.float16, [TILE_M, WIDTH], w1_ring[0].type.layout)
    first_tile, num_tiles, stride = schedule(CONSUMER, M, CFG)
    cols = gl.arange(0, WIDTH, gl.SliceLayout(0, _ROWS))
    step = 0
    for tile in range(first_tile, num_tiles, stride):
        rows = _rows(tile, _ROWS)
        x_tile = _load_rows(x, rows, cols, M, SHAPE.in_features)
        acc = gl.zeros_like(x_tile) + _load_bias(b2, cols, B2_STRIDE, SHAPE.out_features)
        if seed is None:
            acc += x_tile if SKIP else _load_rows(residual, rows, cols, M, SHAPE.out_features)
        x_terms = as_operand(x_tile, CFG)
        x_lo.store(x_terms[1])
        fence_async_shared()
        x_hi, x_scale = _as_left(x_terms[0], ACTS), gl.convert_layout(x_terms[2], gl.SliceLayout(1, ACTS))
        for start in range(0, SHAPE.intermediate_size, CFG.block_n):
            offs_n = start + gl.arange(0, CFG.block_n, gl.SliceLayout(0, ACTS))
            bias, w1_scale, w2_scale = vector_pointers(vectors, offs_n, SHAPE, CFG)
            bias, w1_scale, w2_scale = gl.load(bias), gl.load(w1_scale), gl.load(w2_scale)
            w_hi, w_lo = acquire(w1_ring, step)
            act = _mma_fp16x3(x_hi, x_lo, w_hi.permute((1, 0)), w_lo.permute((1, 0)), ACTS)
            release(w1_ring, step)
            act = activate_biased(act * (x_scale[:, None] * w1_scale[None, :]), bias[None, :], ACT)
            act = drop_activations(act, act_seed, _rows(tile, ACTS)[:, None], offs_n[None, :], act_dropout)
            act_hi, act_lo, act_scale = split_left(act, w2_scale)
            w_hi, w_lo = acquire(w2_ring, step)
            product = _mma_fp16x3(_as_left(act_hi, _ROWS), _as_left(act_lo, _ROWS), w_hi, w_lo, _ROWS)
            release(w2_ring, step)
            acc += product * gl.convert_layout(act_scale, _ROWS)
            step += 1
        if seed is not None:
            acc = apply_dropout(acc, seed, rows, cols, threshold, scale)
            acc += _load_rows(x if SKIP else residual, rows, cols, M, SHAPE.out_features)
        _store_rows(out, rows, cols, M, SHAPE.out_features, acc)
    _sit_out(w1_ring, w2_ring, step, M, SHAPE, CFG)


@gluon.jit
def schedule(CONSUMER: gl.constexpr, M: Scalar, CFG: Constants) -> gl.tuple:
    """The start, end and stride of a consumer's token tiles."""
    first_tile = gl.program_id(0) + CONSUMER * gl.num_programs(0)
    return first_tile, gl.cdiv(M, TILE_M), CFG.block_m // TILE_M * gl.num_programs(0)


@gluon.jit
def _sit_out(
    w1_ring: gl.tuple, w2_ring: gl.tuple, steps_done: Scalar, M: Scalar, SHAPE: Constants, CFG: Constants
) -> None:
    """A consumer that has no tile in the last round must still free the stages."""
    first_tile, num_tiles, stride = schedule(0, M, CFG)
    STEPS_PER_ROUND: gl.constexpr = (SHAPE.intermediate_size + CFG.block_n - 1) // CFG.block_n
    for step in range(steps_done, gl.cdiv(num_tiles - first_tile, stride) * STEPS_PER_ROUND):
        acquire(w1_ring, step)
        release(w1_ring, step)
        acquire(w2_ring, step)
        release(w2_ring, step)


@gluon.jit
def _mma_fp16x3(a_hi: Block, a_lo: Block, b_hi: Buffer, b_lo: Buffer, LAYOUT: gl.constexpr) -> Block:
    """The three MMAs of `dot_fp16x3`, with one wait."""
    N: gl.constexpr = b_hi.shape[1]
    acc = gl.zeros((TILE_M, N), gl.float32, LAYOUT)
    acc = warpgroup_mma(a_lo, b_hi, acc, use_acc=False, is_async=True)
    acc = warpgroup_mma(a_hi, b_lo, acc, is_async=True)
    return warpgroup_mma_wait(deps=[warpgroup_mma(a_hi, b_hi, acc, is_async=True)])


@gluon.jit
def _as_left(tile: Block, RESULT_LAYOUT: gl.constexpr) -> Block:
    return gl.convert_layout(tile, gl.DotOperandLayout(0, RESULT_LAYOUT, 2), assert_trivial=True)


@gluon.jit
def _fetch(x: Descriptor, tile: Scalar, num_tiles: Scalar, buffer: Buffer, barrier: Buffer) -> None:
    mbarrier.expect(barrier, x.block_type.nbytes, pred=tile < num_tiles)
    tma_load(x, [tile * TILE_M, 0], barrier, buffer, pred=tile < num_tiles)


@gluon.jit
def _rows(tile: Scalar, LAYOUT: gl.constexpr) -> Block:
    return tile.to(gl.int64) * TILE_M + gl.arange(0, TILE_M, gl.SliceLayout(1, LAYOUT))


@gluon.jit
def _load_bias(bias: Pointer, offsets: Block, STRIDE: gl.constexpr, SIZE: gl.constexpr) -> Block:
    if bias is None:
        return 0.0
    elif SIZE % offsets.shape[0] == 0:
        return gl.load(bias + offsets * STRIDE).to(gl.float32)[None, :]
    else:
        return gl.load(bias + offsets * STRIDE, offsets < SIZE, 0.0).to(gl.float32)[None, :]


@gluon.jit
def _load_rows(x: Pointer, rows: Block, cols: Block, M: Scalar, N_COLS: gl.constexpr) -> Block:
    if x is None:
        return 0.0
    else:
        mask = (rows < M)[:, None] & (cols < N_COLS)[None, :]
        return gl.load(x + rows[:, None] * N_COLS + cols[None, :], mask, 0.0)


@gluon.jit
def _store_rows(out: Pointer, rows: Block, cols: Block, M: Scalar, N_COLS: gl.constexpr, tile: Block) -> None:
    mask = (rows < M)[:, None] & (cols < N_COLS)[None, :]
    gl.store(out + rows[:, None] * N_COLS + cols[None, :], tile, mask)
