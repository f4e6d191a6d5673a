"""Multi-tensor AdamW in four launches: sum of squares, clip coefficient, update, step increment.

A table on the device has a row of pointers and hyperparameters per tensor, and each program handles one
chunk of one tensor. Gradients are read twice, and the parameters and moments read and written once: 8
passes over memory, against 10 for clipping followed by a fused AdamW. Arithmetic is float32, and the
stores round as in `reference`.
"""

import triton
import triton.language as tl

from fusewright.ops.common.hashing.kernels import GOLDEN_RATIO, fmix32
from fusewright.runtime.language import Block, Pointer, Scalar

# The int64 columns of a table row. `_LR_PTR` is null unless the learning rate is on the device.
_PARAM_PTR, _GRAD_PTR, _EXP_AVG_PTR, _EXP_AVG_SQ_PTR, _STEP_PTR = map(tl.constexpr, range(5))
_NUMEL, FIRST_CHUNK, _PARAM_INDEX, _LR_PTR, _HYPERPARAMS = map(tl.constexpr, range(5, 10))
_ROW_STRIDE = tl.constexpr(13)
# The float32 hyperparameters, packed two to a column from `_HYPERPARAMS` on.
_LR, _WEIGHT_DECAY, _EPS, _ONE_MINUS_BETA1, _BETA2, _ONE_MINUS_BETA2 = map(tl.constexpr, range(6))
_LOG_BETA1, _LOG_BETA2 = map(tl.constexpr, range(6, 8))


@triton.jit
def _find_chunk(table: Pointer, chunk_to_tensor: Pointer, CHUNK: tl.constexpr) -> tl.tuple:
    """This program's table row, its chunk's start and length, and whether the chunk is full and aligned."""
    row = table + tl.load(chunk_to_tensor + tl.program_id(0)) * _ROW_STRIDE
    start = (tl.program_id(0) - tl.load(row + FIRST_CHUNK)) * CHUNK
    length = tl.minimum(tl.load(row + _NUMEL) - start, CHUNK).to(tl.int32)
    address_bits = tl.load(row + _PARAM_PTR) | tl.load(row + _GRAD_PTR)
    address_bits = address_bits | tl.load(row + _EXP_AVG_PTR) | tl.load(row + _EXP_AVG_SQ_PTR)
    return row, start, length, (length == CHUNK) & (address_bits & 15 == 0)


@triton.jit
def _typed_pointer(entry: Pointer, like: Pointer, start: Scalar, ALIGNED: tl.constexpr) -> Pointer:
    """A pointer to element `start` of the tensor whose address is at `entry`, typed as `like` is."""
    ITEMSIZE: tl.constexpr = like.dtype.element_ty.primitive_bitwidth // 8
    pointer = (tl.load(entry) + start * ITEMSIZE).to(like.dtype)
    if ALIGNED:
        pointer = tl.multiple_of(pointer, 16)
    return pointer


@triton.jit
def adamw_grad_sumsq_kernel(
    table: Pointer,
    chunk_to_tensor: Pointer,
    sumsq: Pointer,
    dtype_tags: tl.tuple,
    CHUNK: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """`dtype_tags` are dummy tensors that carry the dtypes which the table's raw addresses lack."""
    _param_tag, grad_tag, _exp_avg_tag, _exp_avg_sq_tag = dtype_tags
    row, start, length, is_full = _find_chunk(table, chunk_to_tensor, CHUNK)
    acc, i = tl.zeros((BLOCK,), tl.float32), tl.arange(0, BLOCK)
    if is_full:
        grad = _typed_pointer(row + _GRAD_PTR, grad_tag, start, True)
        for offset in tl.static_range(0, CHUNK, BLOCK):
            values = tl.load(grad + offset + i).to(tl.float32)
            acc += values * values
    else:
        grad = _typed_pointer(row + _GRAD_PTR, grad_tag, start, False)
        for offset in range(0, length, BLOCK):
            values = tl.load(grad + offset + i, mask=offset + i < length, other=0.0).to(tl.float32)
            acc += values * values
    tl.store(sumsq + tl.program_id(0), tl.sum(acc))


@triton.jit(do_not_specialize=["num_partials"])
def adamw_clip_coef_kernel(
    sumsq: Pointer, grad_scale: Pointer, found_inf: Pointer, skipped: Pointer, results: Pointer,
    num_partials: Scalar, max_norm: Scalar, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """Writes the norm to `results[0]`, and the clip coefficient, or NaN to skip the step, to `results[4]`."""
    acc = tl.zeros((BLOCK,), tl.float32)
    for start in range(0, num_partials, BLOCK):
        i = tl.arange(0, BLOCK) + start
        acc += tl.load(sumsq + i, mask=i < num_partials, other=0.0)
    inv_scale = 1.0
    if grad_scale is not None:
        inv_scale = tl.div_rn(1.0, tl.load(grad_scale))
    norm = tl.sqrt_rn(tl.sum(acc)) * inv_scale
    is_finite = norm < float("inf")
    if found_inf is not None:
        is_finite = is_finite & (tl.load(found_inf) == 0)
    tl.store(results, norm)
    coef_ptr, coef = results + 4, tl.minimum(max_norm / (norm + 1e-6), 1.0) * inv_scale
    tl.store(coef_ptr, tl.where(is_finite, coef, float("nan")))
    tl.atomic_add(skipped, tl.where(is_finite, 0, 1).to(tl.int64))


@triton.jit
def adamw_update_kernel(
    table: Pointer,
    chunk_to_tensor: Pointer,
    clip_coef: Pointer,
    dtype_tags: tl.tuple,
    CHUNK: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    row, start, length, is_full = _find_chunk(table, chunk_to_tensor, CHUNK)
    coef = tl.load(clip_coef)
    if coef == coef:  # NaN skips the step
        if is_full:
            _update_chunk(row, dtype_tags, start, CHUNK, coef, BLOCK, True)
        else:
            _update_chunk(row, dtype_tags, start, length, coef, BLOCK, False)


@triton.jit
def _update_chunk(
    row: Pointer, dtype_tags: tl.tuple, start: Scalar, length: Scalar, coef: Scalar, BLOCK: tl.constexpr,
    IS_FULL: tl.constexpr,
) -> None:  # fmt: skip
    FLOAT_PTR: tl.constexpr = tl.pointer_type(tl.float32)
    param_tag, grad_tag, exp_avg_tag, exp_avg_sq_tag = dtype_tags
    hyperparams, step = (row + _HYPERPARAMS).to(FLOAT_PTR), tl.load(tl.load(row + _STEP_PTR).to(FLOAT_PTR))
    device_lr = tl.load(tl.load(row + _LR_PTR).to(FLOAT_PTR), mask=tl.load(row + _LR_PTR) != 0, other=0.0)
    lr = device_lr + tl.load(hyperparams + _LR)
    decay, eps = 1 - lr * tl.load(hyperparams + _WEIGHT_DECAY), tl.load(hyperparams + _EPS)
    one_minus_beta1 = tl.load(hyperparams + _ONE_MINUS_BETA1)
    beta2, one_minus_beta2 = tl.load(hyperparams + _BETA2), tl.load(hyperparams + _ONE_MINUS_BETA2)
    step_size = tl.div_rn(lr, _one_minus_exp(tl.load(hyperparams + _LOG_BETA1) * (step + 1)))
    inv_correction2 = tl.div_rn(1.0, _one_minus_exp(tl.load(hyperparams + _LOG_BETA2) * (step + 1)))
    key = fmix32(fmix32(step.to(tl.uint32) + GOLDEN_RATIO) + tl.load(row + _PARAM_INDEX).to(tl.uint32))
    key = fmix32(key + (start >> 32).to(tl.uint32))
    param_ptr = _typed_pointer(row + _PARAM_PTR, param_tag, start, IS_FULL)
    grad_ptr = _typed_pointer(row + _GRAD_PTR, grad_tag, start, IS_FULL)
    exp_avg_ptr = _typed_pointer(row + _EXP_AVG_PTR, exp_avg_tag, start, IS_FULL)
    exp_avg_sq_ptr = _typed_pointer(row + _EXP_AVG_SQ_PTR, exp_avg_sq_tag, start, IS_FULL)
    for offset in range(0, length, BLOCK):
        i = tl.arange(0, BLOCK) + offset
        mask = None if IS_FULL else i < length
        param = tl.load(param_ptr + i, mask=mask)
        grad = tl.load(grad_ptr + i, mask=mask).to(tl.float32) * coef
        exp_avg = tl.load(exp_avg_ptr + i, mask=mask).to(tl.float32)
        exp_avg_sq = tl.load(exp_avg_sq_ptr + i, mask=mask)
        exp_avg = exp_avg + (grad - exp_avg) * one_minus_beta1
        exp_avg_sq = exp_avg_sq.to(tl.float32) * beta2 + grad * one_minus_beta2 * grad
        param = param.to(tl.float32) * decay
        param = param - step_size * exp_avg / (tl.sqrt(exp_avg_sq * inv_correction2) + eps)
        bits = fmix32(key + (start.to(tl.uint32) + i.to(tl.uint32)) * GOLDEN_RATIO)
        _store_rounded(param_ptr + i, param, bits >> 16, mask)
        _store_rounded(exp_avg_ptr + i, exp_avg, bits & 0xFFFF, mask)
        _store_rounded(exp_avg_sq_ptr + i, exp_avg_sq, (bits >> 8) & 0xFFFF, mask)


@triton.jit
def _one_minus_exp(x: Scalar) -> Scalar:
    """`-expm1(x)`: a Taylor series near 0, where the subtraction would cancel."""
    series = 1 + x * (1 / 2 + x * (1 / 6 + x * (1 / 24 + x * (1 / 120 + x * (1 / 720 + x * (1 / 5040))))))
    return tl.where(x > -0.3, -x * series, 1 - tl.exp(x))


@triton.jit
def _store_rounded(pointer: Pointer, value: Block, bits: Block, mask: Block) -> None:
    """A bfloat16 store rounds stochastically, with 16 random `bits` per element."""
    if pointer.dtype.element_ty == tl.bfloat16:
        upper = tl.where(value == value, (value.to(tl.uint32, bitcast=True) + bits) >> 16, 0x7FC0)
        value = upper.to(tl.uint16).to(tl.bfloat16, bitcast=True)
    tl.store(pointer, value, mask=mask)


@triton.jit(do_not_specialize=["num_tensors"])
def adamw_increment_step_kernel(
    table: Pointer, clip_coef: Pointer, num_tensors: Scalar, BLOCK: tl.constexpr
) -> None:
    i, coef = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK), tl.load(clip_coef)
    addresses = tl.load(table + i * _ROW_STRIDE + _STEP_PTR, mask=i < num_tensors, other=0)
    step_ptrs = addresses.to(tl.pointer_type(tl.float32))
    tl.atomic_add(step_ptrs, tl.where(coef == coef, 1.0, 0.0), mask=i < num_tensors, sem="relaxed")
