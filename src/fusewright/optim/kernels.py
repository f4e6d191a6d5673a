"""The step in four launches, however many tensors there are: squares, judge, update, advance.

A table on the device has a row of addresses and options for each tensor, and a block takes one piece
of one tensor. The gradients are read twice, and the rest read and written once: 8 transfers, where
clipping and then a fused AdamW make 10. Float32 until the stores, and rounded as in `reference`.
"""

import functools
import struct
from typing import Any

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor

from fusewright.ops.dropout_add import reference as hashing
from fusewright.ops.dropout_add.kernels import mix
from fusewright.optim.reference import log
from fusewright.optim.step import Entry
from fusewright.runtime.language import Block, Pointer, Scalar
from fusewright.runtime.launch import Launch
from fusewright.runtime.layout import cdiv

PIECE, BLOCK, WARPS = 16_384, 2048, 8  # elements that a block takes in all and at a time

# The int64 columns of a row. From _OPTIONS on it holds float32 pairs, in the order of `_options`.
_STEP, _COUNT, _FIRST_PIECE, _NUMBER, _LR, _OPTIONS, _ROW = map(tl.constexpr, (4, 5, 6, 7, 8, 9, 13))
_GOLDEN = tl.constexpr(hashing.STEP)

_captured: list[Tensor] = []  # what CUDA graphs copy their tables from


@triton.jit
def _piece(table: Pointer, owners: Pointer, PIECE: tl.constexpr) -> tl.tuple:
    """This block's row, where in the tensor it starts, its length, and whether it is whole and aligned."""
    row = table + tl.load(owners + tl.program_id(0)) * _ROW
    start = (tl.program_id(0) - tl.load(row + _FIRST_PIECE)) * PIECE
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


class Bucket:
    """As `reference.Bucket`."""

    def __init__(self, entries: list[Entry]) -> None:
        self.device, self.like = entries[0].param.device, tuple(t.new_empty(1) for t in entries[0][:4])
        self.stand_ins: list[tuple[Tensor, Tensor]] = []  # for tensors that are laid out awkwardly
        self.kept: list[Tensor] = []
        options = {id(entry.group): entry.group for entry in entries}
        columns = {key: self._options(group) for key, group in options.items()}
        rows, pieces = [], 0
        for entry in entries:
            count, addresses = entry.param.numel(), [tensor.data_ptr() for tensor in self._flat(entry)]
            rows.append((*addresses, count, pieces, entry.number, *columns[id(entry.group)]))
            pieces += cdiv(count, PIECE)
        self.table = _uploaded(np.array(rows, dtype=np.int64), self.device)
        self.owners, self.launches = _planned(tuple(row[_COUNT] for row in rows), self.device, self._kinds())

    def squares(self) -> Tensor:
        squares = torch.empty(len(self.owners), dtype=torch.float32, device=self.device)
        self.launches[0](self.table, self.owners, squares, self.like)
        return squares

    def update(self, factor: Tensor) -> None:
        factor = factor.to(self.device, torch.float32)
        self.launches[1](self.table, self.owners, factor, self.like)
        self.launches[2](self.table, factor)
        for real, stand_in in self.stand_ins:
            real.copy_(stand_in)

    def _kinds(self) -> tuple[torch.dtype, ...]:
        return tuple(tensor.dtype for tensor in self.like)

    def _flat(self, entry: Entry) -> tuple[Tensor, ...]:
        """Its five tensors, or stand-ins, such that the first four have their elements in the same order."""
        param, grad, first, second, step = tensors = entry[:5]
        for name, tensor in (("exp_avg", first), ("exp_avg_sq", second), ("gradient", grad)):
            if tensor.shape != param.shape or tensor.device != self.device:
                found = f"{list(tensor.shape)} on {tensor.device}"
                raise ValueError(
                    f"AdamW: a parameter is {list(param.shape)} on {self.device}, but its {name} is {found}"
                )
        if (
            all([t.is_contiguous() for t in tensors])
            and step.device == self.device
            and step.dtype == torch.float32
        ):
            return tensors
        flat = (*[tensor.contiguous() for tensor in tensors[:4]], step.to(self.device, torch.float32))
        self.stand_ins += [(a, b) for a, b in zip(tensors, flat, strict=True) if a is not b and a is not grad]
        self.kept += flat
        return flat

    def _options(self, group: dict[str, Any]) -> tuple[int, ...]:
        """The end of a row. A learning rate on the device is read there, so that graphs can follow it."""
        lr, address, (beta1, beta2) = group["lr"], 0, map(float, group["betas"])
        if isinstance(lr, Tensor) and lr.device == self.device:
            self.kept.append(lr.float())
            lr, address = 0, self.kept[-1].data_ptr()
        numbers = (
            float(lr),
            group["weight_decay"],
            group["eps"],
            1 - beta1,
            beta2,
            1 - beta2,
            log(beta1),
            log(beta2),
        )
        return address, *struct.unpack("4q", struct.pack("8f", *numbers))


def judge(
    squares: Tensor, max_norm: float, scale: Tensor | None, overflowed: Tensor | None, skipped: Tensor
) -> tuple[Tensor, Tensor]:
    """As `reference.judge`."""
    results = squares.new_empty(5)  # with the two 16 bytes apart, as Triton likes its addresses
    launch = _judging(
        len(squares), min(float(max_norm), 3e38), squares.device, scale is None, overflowed is None
    )
    launch(squares, *[t if t is None else t.float() for t in (scale, overflowed)], skipped, results)
    return results[0], results[4]


@functools.lru_cache(64)
def _judging(count: int, max_norm: float, device: torch.device, *_: bool) -> Launch:
    return Launch(adamw_judge_kernel, (1,), device, count=count, max_norm=max_norm, BLOCK=8192, num_warps=16)


@functools.lru_cache(64)
def _planned(counts: tuple[int, ...], device: torch.device, _: object) -> tuple[Tensor, list[Launch]]:
    """Which tensor each piece belongs to, and the three launches over them."""
    owners = np.repeat(np.arange(len(counts), dtype=np.int32), [cdiv(count, PIECE) for count in counts])
    fixed = {"PIECE": PIECE, "BLOCK": BLOCK, "num_warps": WARPS}
    launches = [
        Launch(kernel, (len(owners),), device, **fixed)
        for kernel in (adamw_squares_kernel, adamw_update_kernel)
    ]
    launches.append(
        Launch(adamw_advance_kernel, (cdiv(len(counts), 128),), device, rows=len(counts), BLOCK=128)
    )
    return _uploaded(owners, device), launches


def _uploaded(array: np.ndarray, device: torch.device) -> Tensor:
    """Without waiting for the GPU."""
    host = torch.from_numpy(array)
    if device.type == "cuda":
        host = host.pin_memory()
        if torch.cuda.is_current_stream_capturing():
            _captured.append(host)
    return host.to(device, non_blocking=True)
