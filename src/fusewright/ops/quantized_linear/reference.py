"""Packing and unpacking in PyTorch. See `format` for the layout."""

from collections.abc import Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fusewright.ops.quantized_linear.format import BLOCK, SUPER, Format, Layout
from fusewright.runtime.layout import cdiv, without_autocast


def strips(rows: int, width: int, device: torch.device) -> Iterator[slice]:
    """Rows to work on at once: what a CPU's cache holds, or 64 MiB of float32 on a GPU."""
    step = max((2**19 if device.type == "cpu" else 2**24) // max(width, 1), 1)
    return (slice(first, first + step) for first in range(0, max(rows, 1), step))


def pack(format: Format, codes: Tensor, entries: Tensor, supers: Tensor | None = None) -> Tensor:
    """From uint8 `codes[rows, width]`, `entries[rows, groups, 1 or 2]` and `supers[rows, width / 256, 2]`."""
    rows, width = codes.shape
    layout, extra = Layout.of(format, width), format.bits % 4
    blocks = F.pad(codes, (0, -width % BLOCK)).unflatten(1, (cdiv(width, BLOCK), BLOCK))
    sections = {0: blocks if format.bits == 8 else (blocks[..., :16] & 15) | (blocks[..., 16:] << 4)}
    if extra:
        shifts = torch.arange(0, 8, extra, dtype=torch.uint8, device=codes.device)[:, None]
        sections[layout.high] = ((blocks >> 4).unflatten(2, (extra, -1, 4)) << shifts).sum(
            3, dtype=torch.uint8
        )
    sections |= {layout.scales: entries} | ({} if supers is None else {layout.supers: supers})
    data = codes.new_zeros(rows, 4 * layout.words)
    for word, section in sections.items():
        raw = section.flatten(1).contiguous().view(torch.uint8)
        data[:, 4 * word : 4 * word + raw.shape[1]] = raw
    return data.view(torch.int32) if data.numel() else data.new_zeros(rows, layout.words, dtype=torch.int32)


def unpack(data: Tensor, width: int, format: Format) -> Tensor:
    """The weights, in float32."""
    layout, blocks, extra = Layout.of(format, width), cdiv(width, BLOCK), format.bits % 4
    if not data.shape[0] or not width:
        return data.new_zeros(data.shape[0], width, dtype=torch.float32)

    def section(first: int, dtype: torch.dtype, *shape: int) -> Tensor:
        return data[:, first:].view(dtype)[:, : shape[0] * shape[1]].unflatten(1, shape)

    codes = section(0, torch.uint8, blocks, layout.high // blocks * 4)
    if format.bits < 8:
        codes = torch.cat((codes & 15, codes >> 4), 2)
    if extra:
        high = section(layout.high, torch.int32, blocks, extra)
        mask = 0x10101010 * (2**extra - 1)
        quads = [
            (high << 4 - shift if shift <= 4 else high >> shift - 4) & mask for shift in range(0, 8, extra)
        ]
        codes |= torch.stack(quads, 3).view(torch.uint8).flatten(2)
    groups = cdiv(blocks * BLOCK, format.group)
    scale_dtype = torch.int8 if format.nested else torch.float16
    entries = section(layout.scales, scale_dtype, groups, 1 + format.offsets).float()
    if format.nested:
        supers = section(layout.supers, torch.float16, width // SUPER, 2)[..., : entries.shape[2]]
        entries = (entries.unflatten(1, (width // SUPER, -1)) * supers[:, :, None]).flatten(1, 2)
    padding = groups * format.group - blocks * BLOCK
    weights = (
        (F.pad(codes.flatten(1), (0, padding)) if padding else codes)
        .reshape(-1, groups, format.group)
        .float()
    )
    weights = (weights.sub_(format.zero) if format.zero else weights).mul_(entries[..., :1])
    return (weights.add_(entries[..., 1:]) if format.offsets else weights).flatten(1)[:, :width]


def dequantize(like: Tensor, data: Tensor, ids: Tensor | None, width: int, *format: Any) -> Tensor:
    data = data if ids is None else data[ids]
    out = like.new_empty(data.shape[0], width)
    for rows in strips(data.shape[0], width, data.device):
        out[rows] = unpack(data[rows], width, Format(*format))
    return out


@without_autocast
def quantized_linear(x: Tensor, data: Tensor, bias: Tensor | None, width: int, *format: Any) -> Tensor:
    parts = [
        F.linear(
            x, unpack(data[rows], width, Format(*format)).to(x.dtype), None if bias is None else bias[rows]
        )
        for rows in strips(data.shape[0], width, data.device)
    ]
    return torch.cat(parts, -1)
