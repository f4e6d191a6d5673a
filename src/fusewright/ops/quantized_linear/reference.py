"""Packing and dequantisation in PyTorch. See `format` for the layout."""

from collections.abc import Iterator, Sequence
from functools import reduce
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fusewright.ops.quantized_linear.format import BLOCK_SIZE, CODEBOOKS, SUPER_BLOCK_SIZE, Format, Layout
from fusewright.runtime.layout import cdiv, without_autocast

SCALE_DTYPES = {
    "float16": torch.float16,
    "bfloat16": torch.bfloat16,
    "float32": torch.float32,
    "e8m0": torch.float8_e8m0fnu,
}


def row_chunks(rows: int, n_cols: int, device: torch.device) -> Iterator[slice]:
    """Chunks of rows to process at once: what fits a CPU's cache, or 64 MiB of float32 on a GPU."""
    step = max((2**19 if device.type == "cpu" else 2**24) // max(n_cols, 1), 1)
    return (slice(start, start + step) for start in range(0, max(rows, 1), step))


def pack(format: Format, codes: Tensor, qparams: Tensor, super_scales: Tensor | None = None) -> Tensor:
    """Pack uint8 `codes[N, K]` with their scales.

    `qparams[N, groups, ...]` holds the groups' entries, in any dtype that has their bytes. A nested format
    also needs `super_scales[N, K / 256, 2]`.
    """
    N, K = codes.shape
    layout, low_bits = Layout.of(format, K), format.low_bits
    data = torch.zeros(N, layout.words, dtype=torch.int32, device=codes.device)
    if not data.numel():
        return data
    quads = F.pad(codes, (0, -K % BLOCK_SIZE)).contiguous().view(torch.int32).unflatten(1, (-1, 8))
    low = (quads & _byte_mask(low_bits)).split(low_bits, 2)
    sections = {0: _merge(low, low_bits), layout.scales: qparams}
    if high_bits := format.bits - low_bits:
        high = (quads >> low_bits & _byte_mask(high_bits)).unflatten(2, (high_bits, -1))
        sections[layout.high] = _merge(high.unbind(3), high_bits)
    if super_scales is not None:
        sections[layout.supers] = super_scales
    for word, section in sections.items():
        raw = section.reshape(-1).contiguous().view(torch.uint8).view(N, -1)
        data[:, word:].view(torch.uint8)[:, : raw.shape[1]] = raw
    return data


def _byte_mask(bits: int) -> int:
    """Selects the low `bits` of each byte of an int32."""
    return -1 if bits == 8 else 0x01010101 * (2**bits - 1)


def _merge(fields: Sequence[Tensor], bits: int) -> Tensor:
    return reduce(torch.bitwise_or, (field << i * bits for i, field in enumerate(fields)))


def _fields(words: Tensor, bits: int) -> list[Tensor]:
    return [words >> shift & _byte_mask(bits) for shift in range(0, 8, bits)]


def _section(data: Tensor, start: int, dtype: torch.dtype, *shape: int) -> Tensor:
    return data[:, start:].view(dtype)[:, : shape[0] * shape[1]].unflatten(1, shape)


def unpack_codes(data: Tensor, K: int, format: Format) -> Tensor:
    """uint8 `[N, K]`, where K is rounded up to whole blocks."""
    blocks, low_bits = cdiv(K, BLOCK_SIZE), format.low_bits
    quads = _section(data, 0, torch.int32, blocks, low_bits)
    if low_bits < 8:
        quads = torch.cat(_fields(quads, low_bits), 2)
    if high_bits := format.bits - low_bits:
        high = _section(data, Layout.of(format, K).high, torch.int32, blocks, high_bits)
        quads |= torch.stack(_fields(high, high_bits), 3).flatten(2) << low_bits
    return quads.view(torch.uint8).flatten(1)


def unpack_qparams(data: Tensor, K: int, format: Format) -> Tensor:
    """float32 `[N, groups, 1 or 2]`: each group's scale, and then any offset or zero point."""
    layout, groups = Layout.of(format, K), cdiv(cdiv(K, BLOCK_SIZE) * BLOCK_SIZE, format.group)
    if not format.nested:
        return _section(
            data, layout.scales, SCALE_DTYPES[format.scale_type], groups, format.entry_size
        ).float()
    integers = _section(data, layout.scales, torch.int8, groups, format.entry_bytes)
    super_scales = _section(data, layout.supers, torch.float16, K // SUPER_BLOCK_SIZE, 2)
    return multiply_out(format, integers, super_scales)


def multiply_out(format: Format, integers: Tensor, super_scales: Tensor) -> Tensor:
    """The float32 scales and offsets that a nested format's two levels amount to."""
    integers = integers.view(torch.int8).reshape(*super_scales.shape[:2], -1, format.entry_bytes)
    if format.nested == 4:
        integers = torch.cat((integers & 15, integers >> 4 & 15), 3)
    return (integers * super_scales[:, :, None, : format.entry_size].float()).flatten(1, 2)


def code_values(codes: Tensor, format: Format) -> Tensor:
    """What the codes mean, in float32."""
    if format.values == "int":
        return codes.float()
    if format.values == "e4m3":
        return codes.view(torch.float8_e4m3fn).float()
    levels, step = CODEBOOKS[format.values]
    return (torch.tensor(levels, dtype=torch.float32, device=codes.device) * step)[codes.int()]


def to_float32(data: Tensor, K: int, format: Format) -> Tensor:
    """The dequantised weights, in float32."""
    if not data.shape[0] or not K:
        return data.new_zeros(data.shape[0], K, dtype=torch.float32)
    codes, qparams = unpack_codes(data, K, format), unpack_qparams(data, K, format)
    if padding := qparams.shape[1] * format.group - codes.shape[1]:
        codes = F.pad(codes, (0, padding))
    weights = code_values(codes, format).unflatten(1, (-1, format.group))
    if format.zero or format.zero_points:
        weights -= qparams[..., 1:] if format.zero_points else format.zero
    weights *= qparams[..., :1]
    return (weights.add_(qparams[..., 1:]) if format.offsets else weights).flatten(1)[:, :K]


def dequantize(like: Tensor, data: Tensor, ids: Tensor | None, K: int, *format: Any) -> Tensor:
    data = data if ids is None else data[ids]
    out = like.new_empty(data.shape[0], K)
    for rows in row_chunks(data.shape[0], K, data.device):
        out[rows] = to_float32(data[rows], K, Format(*format))
    return out


@without_autocast
def quantized_linear(x: Tensor, data: Tensor, bias: Tensor | None, K: int, *format: Any) -> Tensor:
    def project(rows: slice) -> Tensor:
        weight = to_float32(data[rows], K, Format(*format)).to(x.dtype)
        return F.linear(x, weight, None if bias is None else bias[rows])

    return torch.cat([project(rows) for rows in row_chunks(data.shape[0], K, data.device)], -1)
