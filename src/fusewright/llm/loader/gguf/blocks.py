"""Repacks ggml's quantised blocks into our one layout. No value changes, except in `_reorder_blocks`.

Each function takes `[rows, blocks, bytes]`, and returns the arguments of `pack` after the format.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from fusewright.ops.quantized_linear import QuantizedWeight, reference
from fusewright.ops.quantized_linear.format import BLOCK_SIZE, SUPER_BLOCK_SIZE, Format, Layout


def _as_float16(raw: Tensor) -> Tensor:
    return raw.contiguous().view(torch.float16)


def _unpack_bits(raw: Tensor, bits: int, run: int) -> Tensor:
    """Each `run` of bytes holds several runs of `bits`-bit fields, the first in the lowest bits."""
    runs = raw.unflatten(2, (-1, run))
    return torch.stack([(runs >> shift) & (2**bits - 1) for shift in range(0, 8, bits)], 3).flatten(1)


def _q8_0(raw: Tensor) -> tuple[Tensor, ...]:
    return (raw[..., 2:] ^ 128).flatten(1), _as_float16(raw[..., :2])


def _q4(raw: Tensor) -> tuple[Tensor, ...]:
    return _unpack_bits(raw[..., -16:], 4, 16), _as_float16(raw[..., :-16])


def _q5(raw: Tensor) -> tuple[Tensor, ...]:
    return _unpack_bits(raw[..., -16:], 4, 16) | (_unpack_bits(raw[..., -20:-16], 1, 1) << 4), _as_float16(
        raw[..., :-20]
    )


def _q4_or_5_k(raw: Tensor) -> tuple[Tensor, ...]:
    # Twelve bytes hold eight 6-bit scales and minimums. The last four keep their top bits in the first.
    low, high = raw[..., 4:12].unflatten(2, (2, 4)), raw[..., 12:16]
    high = torch.stack((high & 15, high >> 4), 2) | (low >> 6 << 4)
    codes = _unpack_bits(raw[..., -128:], 4, 32)
    if raw.shape[2] > 144:
        codes |= _unpack_bits(raw[..., 16:48], 1, 32) << 4
    super_scales = _as_float16(raw[..., :4]) * torch.tensor([1, -1], dtype=torch.float16, device=raw.device)
    return codes, torch.cat((low & 63, high), 3).transpose(2, 3), super_scales


def _q6_k(raw: Tensor) -> tuple[Tensor, ...]:
    codes = _unpack_bits(raw[..., :128], 4, 64) | (_unpack_bits(raw[..., 128:192], 2, 32) << 4)
    return codes, raw[..., 192:208], _as_float16(raw[..., 208:]).expand(-1, -1, 2)


class QuantType(NamedTuple):
    format: Format
    block_bytes: int
    split: Callable[[Tensor], tuple[Tensor, ...]]


QUANT_TYPES = {
    "Q8_0": QuantType(Format(8, 32, zero=128), 34, _q8_0),
    "Q4_0": QuantType(Format(4, 32, zero=8), 18, _q4),
    "Q4_1": QuantType(Format(4, 32, offsets=True), 20, _q4),
    "Q5_0": QuantType(Format(5, 32, zero=16), 22, _q5),
    "Q5_1": QuantType(Format(5, 32, offsets=True), 24, _q5),
    "Q4_K": QuantType(Format(4, 32, offsets=True, nested=8), 144, _q4_or_5_k),
    "Q5_K": QuantType(Format(5, 32, offsets=True, nested=8), 176, _q4_or_5_k),
    "Q6_K": QuantType(Format(6, 16, zero=32, nested=8), 210, _q6_k),
}


def format_of(name: str, block_order: Tensor | None) -> Format:
    format = QUANT_TYPES[name].format
    return (
        Format(format.bits, format.group, offsets=True)
        if format.nested and block_order is not None
        else format
    )


def repack(
    name: str,
    raw: Tensor,
    in_features: int,
    device: torch.device,
    row_order: Tensor | None = None,
    block_order: Tensor | None = None,
) -> QuantizedWeight:
    """`raw` has a row of bytes for each row of the matrix. The orders say where in it each of ours is."""
    (stored, block_bytes, split), format = QUANT_TYPES[name], format_of(name, block_order)
    data = torch.empty(len(raw), Layout.of(format, in_features).words, dtype=torch.int32, device=device)
    for rows in reference.row_chunks(len(raw), in_features // 4, device):
        chunk = raw[rows] if row_order is None else raw[row_order[rows]]
        parts = split(chunk.to(device).unflatten(1, (-1, block_bytes)))
        if block_order is not None:
            parts = _reorder_blocks(stored, block_order.to(device), *parts)
        data[rows] = reference.pack(format, *parts)
    return QuantizedWeight(data, in_features, format)


def _reorder_blocks(
    format: Format, order: Tensor, codes: Tensor, qparams: Tensor, super_scales: Tensor | None = None
) -> tuple[Tensor, ...]:
    """This would tear a K-quant's super-blocks, so its two levels of scales are rounded to one float16."""
    if super_scales is not None:
        entries = 1 + format.offsets
        nested = qparams.view(torch.int8).reshape(len(codes), -1, SUPER_BLOCK_SIZE // format.group, entries)
        qparams = (nested * super_scales[:, :, None, :entries].float()).half()
        if not format.offsets:  # the kernels read such groups of 16 only with offsets
            qparams = torch.cat((qparams, qparams * -format.zero), 3)
    blocks = (len(codes), codes.shape[1] // BLOCK_SIZE, -1)
    return codes.reshape(blocks)[:, order].flatten(1), qparams.reshape(blocks)[:, order]
