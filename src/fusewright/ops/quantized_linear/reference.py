"""Packing and dequantisation in PyTorch. See `format` for the layout."""

from collections.abc import Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fusewright.ops.quantized_linear.format import BLOCK_SIZE, SUPER_BLOCK_SIZE, Format, Layout
from fusewright.runtime.layout import cdiv, without_autocast


def row_chunks(rows: int, n_cols: int, device: torch.device) -> Iterator[slice]:
    """Chunks of rows to process at once: what fits a CPU's cache, or 64 MiB of float32 on a GPU."""
    step = max((2**19 if device.type == "cpu" else 2**24) // max(n_cols, 1), 1)
    return (slice(start, start + step) for start in range(0, max(rows, 1), step))


def pack(format: Format, codes: Tensor, qparams: Tensor, super_scales: Tensor | None = None) -> Tensor:
    """Pack uint8 `codes[N, K]` with their scales.

    `qparams[N, groups, 1 or 2]` holds each group's scale and any offset. A nested format also needs
    `super_scales[N, K / 256, 2]`.
    """
    N, K = codes.shape
    layout, high_bits = Layout.of(format, K), format.bits % 4
    blocks = F.pad(codes, (0, -K % BLOCK_SIZE)).unflatten(1, (cdiv(K, BLOCK_SIZE), BLOCK_SIZE))
    sections = {0: blocks if format.bits == 8 else (blocks[..., :16] & 15) | (blocks[..., 16:] << 4)}
    if high_bits:
        shifts = torch.arange(0, 8, high_bits, dtype=torch.uint8, device=codes.device)[:, None]
        high = (blocks >> 4).unflatten(2, (high_bits, -1, 4)) << shifts
        sections[layout.high] = high.sum(3, dtype=torch.uint8)
    sections |= {layout.scales: qparams} | ({} if super_scales is None else {layout.supers: super_scales})
    data = codes.new_zeros(N, 4 * layout.words)
    for word, section in sections.items():
        raw = section.flatten(1).contiguous().view(torch.uint8)
        data[:, 4 * word : 4 * word + raw.shape[1]] = raw
    return data.view(torch.int32) if data.numel() else data.new_zeros(N, layout.words, dtype=torch.int32)


def to_float32(data: Tensor, K: int, format: Format) -> Tensor:
    """The dequantised weights, in float32."""
    layout, blocks, high_bits = Layout.of(format, K), cdiv(K, BLOCK_SIZE), format.bits % 4
    if not data.shape[0] or not K:
        return data.new_zeros(data.shape[0], K, dtype=torch.float32)

    def section(start: int, dtype: torch.dtype, *shape: int) -> Tensor:
        return data[:, start:].view(dtype)[:, : shape[0] * shape[1]].unflatten(1, shape)

    codes = section(0, torch.uint8, blocks, layout.high // blocks * 4)
    if format.bits < 8:
        codes = torch.cat((codes & 15, codes >> 4), 2)
    if high_bits:
        high = section(layout.high, torch.int32, blocks, high_bits)
        mask = 0x10101010 * (2**high_bits - 1)
        quads = [
            (high << 4 - shift if shift <= 4 else high >> shift - 4) & mask
            for shift in range(0, 8, high_bits)
        ]
        codes |= torch.stack(quads, 3).view(torch.uint8).flatten(2)
    groups = cdiv(blocks * BLOCK_SIZE, format.group)
    scale_dtype = torch.int8 if format.nested else torch.float16
    qparams = section(layout.scales, scale_dtype, groups, 1 + format.offsets).float()
    if format.nested:
        super_blocks = K // SUPER_BLOCK_SIZE
        super_scales = section(layout.supers, torch.float16, super_blocks, 2)[..., : qparams.shape[2]]
        qparams = (qparams.unflatten(1, (super_blocks, -1)) * super_scales[:, :, None]).flatten(1, 2)
    padding = groups * format.group - blocks * BLOCK_SIZE
    codes = F.pad(codes.flatten(1), (0, padding)) if padding else codes
    weights = codes.reshape(-1, groups, format.group).float()
    weights = (weights.sub_(format.zero) if format.zero else weights).mul_(qparams[..., :1])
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
