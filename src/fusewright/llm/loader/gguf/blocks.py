"""Repacks ggml's quantised blocks into our one layout. No value changes, except in `_reorder_blocks`.

Each function takes `[rows, blocks, bytes]`, and returns the arguments of `pack` after the format.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from fusewright.llm.loader.bits import reinterpret, unpack_bits
from fusewright.llm.loader.gguf import grids
from fusewright.ops.quantized_linear import QuantizedWeight, reference
from fusewright.ops.quantized_linear.format import BLOCK_SIZE, Format, Layout


def _as_float16(raw: Tensor) -> Tensor:
    return reinterpret(raw, torch.float16)


def _scale_factor(raw: Tensor) -> Tensor:
    """The super-block scales of a type without minimums."""
    return _as_float16(raw).expand(-1, -1, 2)


def _scale_and_minimum_factors(raw: Tensor) -> Tensor:
    """ggml subtracts its minimums, and we add our offsets."""
    return _as_float16(raw) * torch.tensor([1, -1], dtype=torch.float16, device=raw.device)


def _six_bit_scales(low: Tensor, high: Tensor) -> Tensor:
    return (low | high << 4).view(torch.int8) - 32


def _q8_0(raw: Tensor) -> tuple[Tensor, ...]:
    return raw[..., 2:] ^ 128, raw[..., :2]


def _q4(raw: Tensor) -> tuple[Tensor, ...]:
    return unpack_bits(raw[..., -16:], 4, 16), raw[..., :-16]


def _q5(raw: Tensor) -> tuple[Tensor, ...]:
    return unpack_bits(raw[..., -16:], 4, 16) | unpack_bits(raw[..., -20:-16], 1) << 4, raw[..., :-20]


def _q2_k(raw: Tensor) -> tuple[Tensor, ...]:
    return unpack_bits(raw[..., 16:80], 2, 32), raw[..., :16], _scale_and_minimum_factors(raw[..., 80:])


def _q3_k(raw: Tensor) -> tuple[Tensor, ...]:
    codes = unpack_bits(raw[..., 32:96], 2, 32) | unpack_bits(raw[..., :32], 1, 32) << 2
    scales = _six_bit_scales(unpack_bits(raw[..., 96:104], 4, 8), unpack_bits(raw[..., 104:108], 2, 4))
    return codes, scales, _scale_factor(raw[..., 108:])


def _q4_or_5_k(raw: Tensor) -> tuple[Tensor, ...]:
    # Twelve bytes hold eight 6-bit scales and minimums. The last four keep their top bits in the first.
    low, high = raw[..., 4:12].unflatten(2, (2, 4)), raw[..., 12:16]
    high = torch.stack((high & 15, high >> 4), 2) | (low >> 6 << 4)
    codes = unpack_bits(raw[..., -128:], 4, 32)
    if raw.shape[2] > 144:
        codes |= unpack_bits(raw[..., 16:48], 1, 32) << 4
    return codes, torch.cat((low & 63, high), 3).transpose(2, 3), _scale_and_minimum_factors(raw[..., :4])


def _q6_k(raw: Tensor) -> tuple[Tensor, ...]:
    codes = unpack_bits(raw[..., :128], 4, 64) | unpack_bits(raw[..., 128:192], 2, 32) << 4
    return codes, raw[..., 192:208], _scale_factor(raw[..., 208:])


def _iq4_xs(raw: Tensor) -> tuple[Tensor, ...]:
    scales = _six_bit_scales(unpack_bits(raw[..., 4:8], 4), unpack_bits(raw[..., 2:4], 2))
    return unpack_bits(raw[..., 8:], 4, 16), scales, _scale_factor(raw[..., :2])


def _tq2_0(raw: Tensor) -> tuple[Tensor, ...]:
    return unpack_bits(raw[..., :64], 2, 32), raw[..., 64:]


def _tq1_0(raw: Tensor) -> tuple[Tensor, ...]:
    """A byte is a fraction of 256, whose first base-3 digits are the codes: five, or in the last run four."""
    runs = zip(raw[..., :52].split((32, 16, 4), 2), (5, 5, 4), strict=True)
    fractions = torch.cat([run * 3**digit for run, digits in runs for digit in range(digits)], 2)
    return (fractions.short() * 3 >> 8).byte(), raw[..., 52:]


def _q1_0(raw: Tensor) -> tuple[Tensor, ...]:
    return unpack_bits(raw[..., 2:], 1) * 2, raw[..., :2]


class QuantType(NamedTuple):
    format: Format
    block_bytes: int
    split: Callable[[Tensor], tuple[Tensor, ...]]


# Our kernels have no decoding of their own for these, so they take more memory than in the file.
WIDENED_TYPES = {
    "IQ3_S": QuantType(Format(4, 32, nested=8, values="iq3_s"), 110, grids.iq3_s),
    "IQ3_XXS": QuantType(Format(4, 32, nested=8, values="iq3_xxs"), 98, grids.iq3_xxs),
    "IQ2_S": QuantType(Format(3, 16, nested=8, values="iq2"), 82, grids.iq2_s),
    "IQ2_XS": QuantType(Format(3, 16, nested=8, values="iq2"), 74, grids.iq2_xs),
    "IQ2_XXS": QuantType(Format(3, 32, nested=8, values="iq2"), 66, grids.iq2_xxs),
    "IQ1_M": QuantType(Format(3, 16, nested=8, values="iq1"), 56, grids.iq1_m),
    "IQ1_S": QuantType(Format(3, 32, nested=8, values="iq1"), 50, grids.iq1_s),
    "TQ1_0": QuantType(Format(2, 256, zero=1), 54, _tq1_0),
    "Q1_0": QuantType(Format(2, 128, zero=1), 18, _q1_0),
}
QUANT_TYPES = {
    "Q8_0": QuantType(Format(8, 32, zero=128), 34, _q8_0),
    "Q4_0": QuantType(Format(4, 32, zero=8), 18, _q4),
    "Q4_1": QuantType(Format(4, 32, offsets=True), 20, _q4),
    "Q5_0": QuantType(Format(5, 32, zero=16), 22, _q5),
    "Q5_1": QuantType(Format(5, 32, offsets=True), 24, _q5),
    "Q2_K": QuantType(Format(2, 16, offsets=True, nested=4), 84, _q2_k),
    "Q3_K": QuantType(Format(3, 16, zero=4, nested=8), 110, _q3_k),
    "Q4_K": QuantType(Format(4, 32, offsets=True, nested=8), 144, _q4_or_5_k),
    "Q5_K": QuantType(Format(5, 32, offsets=True, nested=8), 176, _q4_or_5_k),
    "Q6_K": QuantType(Format(6, 16, zero=32, nested=8), 210, _q6_k),
    "IQ4_NL": QuantType(Format(4, 32, values="iq4"), 18, _q4),
    "IQ4_XS": QuantType(Format(4, 32, nested=8, values="iq4"), 136, _iq4_xs),
    "MXFP4": QuantType(Format(4, 32, values="e2m1", scale_type="e8m0"), 17, _q4),
    "TQ2_0": QuantType(Format(2, 256, zero=1), 66, _tq2_0),
    **WIDENED_TYPES,
}


def format_of(name: str, block_order: Tensor | None) -> Format:
    format = QUANT_TYPES[name].format
    return format if block_order is None else format._replace(group=min(format.group, BLOCK_SIZE), nested=0)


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
        codes, *scales = split(chunk.to(device).unflatten(1, (-1, block_bytes)))
        parts = codes.flatten(1), *scales
        if block_order is not None:
            parts = _reorder_blocks(stored, block_order.to(device), *parts)
        data[rows] = reference.pack(format, *parts)
    return QuantizedWeight(data, in_features, format)


def _reorder_blocks(
    format: Format, order: Tensor, codes: Tensor, qparams: Tensor, super_scales: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """This would tear a K-quant's super-blocks, so its two levels of scales are rounded to one float16."""
    if super_scales is not None:
        qparams = reference.multiply_out(format, qparams, super_scales).half()
    elif format.group > BLOCK_SIZE:
        qparams = qparams.repeat_interleave(format.group // BLOCK_SIZE, 1)
    blocks = (len(codes), codes.shape[1] // BLOCK_SIZE, -1)
    return codes.reshape(blocks)[:, order].flatten(1), qparams.reshape(blocks)[:, order]
