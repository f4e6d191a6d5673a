"""The step in four launches, however many tensors there are: squares, judge, update, advance.

A table on the device has a row of addresses and options for each tensor, and a block takes one piece
of one tensor. The gradients are read twice, and the rest read and written once: 8 transfers, where
clipping and then a fused AdamW make 10. Float32 until the stores, and rounded as in `reference`.
"""

import triton
import triton.language as tl

from fusewright.ops.common.hashing.kernels import STEP as _GOLDEN
from fusewright.ops.common.hashing.kernels import mix
from fusewright.runtime.language import Block, Pointer, Scalar

# The int64 columns of a row. The first four are addresses, and the options are pairs of float32.
_STEP, _COUNT, FIRST_PIECE, _NUMBER, _LR, _OPTIONS, _ROW = map(tl.constexpr, (4, 5, 6, 7, 8, 9, 13))


@triton.jit
def _piece(table: Pointer, owners: Pointer, PIECE: tl.constexpr) -> tl.tuple:
    """This block's row, where in the tensor it starts, its length, and whether it is whole and aligned."""
    row = table + tl.load(owners + tl.program_id(0)) * _ROW
    start = (tl.program_id(0) - tl.load(row + FIRST_PIECE)) * PIECE
    length = tl.minimum(tl.load(row + _COUNT) - start, PIECE).to(tl.int32)
    address_bits = tl.load(row) | tl.load(row + 1) | tl.load(row + 2) | tl.load(row + 3)
    return row, start, length, (length == PIECE) & (address_bits & 15 == 0)


@triton.jit
def _address(entry: Pointer, like: Pointer, start: Scalar, ALIGNED: tl.constexpr) -> Pointer:
    ITEMSIZE: tl.constexpr = like.dtype.element_ty.primitive_bitwidth // 8
    first = (tl.load(entry) + start * ITEMSIZE).to(like.dtype)
    if ALIGNED:
        first = tl.multiple_of(first, 16)
    return first


@triton.jit
def adamw_squares_kernel(
    table: Pointer,
    owners: Pointer,
    squares: Pointer,
    like: tl.tuple,
    PIECE: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """`like` has a tensor each for the dtypes of the parameters, their gradients and the two moments."""
    row, start, length, whole = _piece(table, owners, PIECE)
    total, i = tl.zeros((BLOCK,), tl.float32), tl.arange(0, BLOCK)
    if whole:
        grad = _address(row + 1, like[1], start, True)
        for offset in tl.static_range(0, PIECE, BLOCK):
            values = tl.load(grad + offset + i).to(tl.float32)
            total += values * values
    else:
        grad = _address(row + 1, like[1], start, False)
        for offset in range(0, length, BLOCK):
            values = tl.load(grad + offset + i, mask=offset + i < length, other=0.0).to(tl.float32)
            total += values * values
    tl.store(squares + tl.program_id(0), tl.sum(total))


@triton.jit(do_not_specialize=["count"])
def adamw_judge_kernel(
    squares: Pointer, scale: Pointer, overflowed: Pointer, skipped: Pointer, results: Pointer, count: Scalar,
    max_norm: Scalar, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    total = tl.zeros((BLOCK,), tl.float32)
    for start in range(0, count, BLOCK):
        i = tl.arange(0, BLOCK) + start
        total += tl.load(squares + i, mask=i < count, other=0.0)
    unscale = 1.0
    if scale is not None:
        unscale = tl.div_rn(1.0, tl.load(scale))
    norm = tl.sqrt_rn(tl.sum(total)) * unscale
    fine = norm < float("inf")
    if overflowed is not None:
        fine = fine & (tl.load(overflowed) == 0)
    tl.store(results, norm)
    tl.store(results + 4, tl.where(fine, tl.minimum(max_norm / (norm + 1e-6), 1.0) * unscale, float("nan")))
    tl.atomic_add(skipped, tl.where(fine, 0, 1).to(tl.int64))


@triton.jit
def adamw_update_kernel(
    table: Pointer, owners: Pointer, factor: Pointer, like: tl.tuple, PIECE: tl.constexpr, BLOCK: tl.constexpr
) -> None:
    row, start, length, whole = _piece(table, owners, PIECE)
    scale = tl.load(factor)
    if scale == scale:
        if whole:
            _update(row, like, start, PIECE, scale, BLOCK, True)
        else:
            _update(row, like, start, length, scale, BLOCK, False)


@triton.jit
def _update(
    row: Pointer, like: tl.tuple, start: Scalar, length: Scalar, scale: Scalar, BLOCK: tl.constexpr,
    WHOLE: tl.constexpr,
) -> None:  # fmt: skip
    FLOATS: tl.constexpr = tl.pointer_type(tl.float32)
    options, step = (row + _OPTIONS).to(FLOATS), tl.load(tl.load(row + _STEP).to(FLOATS))
    lr = tl.load(tl.load(row + _LR).to(FLOATS), mask=tl.load(row + _LR) != 0, other=0.0) + tl.load(options)
    kept, eps = 1 - lr * tl.load(options + 1), tl.load(options + 2)
    share1, beta2, share2 = tl.load(options + 3), tl.load(options + 4), tl.load(options + 5)
    rate = tl.div_rn(lr, _one_minus_exp(tl.load(options + 6) * (step + 1)))
    unbias = tl.div_rn(1.0, _one_minus_exp(tl.load(options + 7) * (step + 1)))
    key = mix(mix(step.to(tl.uint32) + _GOLDEN) + tl.load(row + _NUMBER).to(tl.uint32))
    key = mix(key + (start >> 32).to(tl.uint32))
    params, grads = _address(row, like[0], start, WHOLE), _address(row + 1, like[1], start, WHOLE)
    firsts, seconds = _address(row + 2, like[2], start, WHOLE), _address(row + 3, like[3], start, WHOLE)
    for offset in range(0, length, BLOCK):
        i = tl.arange(0, BLOCK) + offset
        inside = None if WHOLE else i < length
        param, grad = tl.load(params + i, mask=inside), tl.load(grads + i, mask=inside).to(tl.float32) * scale
        first, second = tl.load(firsts + i, mask=inside).to(tl.float32), tl.load(seconds + i, mask=inside)
        first, second = first + (grad - first) * share1, second.to(tl.float32) * beta2 + grad * share2 * grad
        param = param.to(tl.float32) * kept - rate * first / (tl.sqrt(second * unbias) + eps)
        bits = mix(key + (start.to(tl.uint32) + i.to(tl.uint32)) * _GOLDEN)
        _store(params + i, param, bits >> 16, inside)
        _store(firsts + i, first, bits & 0xFFFF, inside)
        _store(seconds + i, second, (bits >> 8) & 0xFFFF, inside)


@triton.jit
def _one_minus_exp(x: Scalar) -> Scalar:
    series = 1 + x * (1 / 2 + x * (1 / 6 + x * (1 / 24 + x * (1 / 120 + x * (1 / 720 + x * (1 / 5040))))))
    return tl.where(x > -0.3, -x * series, 1 - tl.exp(x))


@triton.jit
def _store(place: Pointer, value: Block, bits: Block, inside: Block) -> None:
    if place.dtype.element_ty == tl.bfloat16:
        upper = tl.where(value == value, (value.to(tl.uint32, bitcast=True) + bits) >> 16, 0x7FC0)
        value = upper.to(tl.uint16).to(tl.bfloat16, bitcast=True)
    tl.store(place, value, mask=inside)


@triton.jit(do_not_specialize=["rows"])
def adamw_advance_kernel(table: Pointer, factor: Pointer, rows: Scalar, BLOCK: tl.constexpr) -> None:
    i, scale = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK), tl.load(factor)
    steps = tl.load(table + i * _ROW + _STEP, mask=i < rows, other=0).to(tl.pointer_type(tl.float32))
    tl.atomic_add(steps, tl.where(scale == scale, 1.0, 0.0), mask=i < rows, sem="relaxed")
