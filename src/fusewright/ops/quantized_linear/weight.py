"""A quantised matrix, and making one."""

import math
from dataclasses import dataclass, replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fusewright.ops.quantized_linear import reference
from fusewright.ops.quantized_linear.format import BLOCK, Format, Layout
from fusewright.runtime.checks import Checks
from fusewright.runtime.layout import cdiv

BITS = {"int8": 8, "int4": 4}


@dataclass(frozen=True, eq=False)
class QuantizedWeight:
    """An `[out, in]` matrix, as `quantize` makes it. Each row is a row of packed words in `data`."""

    data: Tensor
    width: int
    format: Format

    @property
    def shape(self) -> torch.Size:
        return torch.Size((self.data.shape[0], self.width))

    @property
    def device(self) -> torch.device:
        return self.data.device

    @property
    def nbytes(self) -> int:
        return self.data.nbytes

    def to(self, device: torch.device | str) -> "QuantizedWeight":
        if isinstance(device, torch.dtype):
            Checks("QuantizedWeight.to").fail("device", "be a device", device, TypeError)
        return replace(self, data=self.data.to(device))

    def __repr__(self) -> str:
        return f"QuantizedWeight({list(self.shape)}, {self.format.bits} bits, {self.device})"


def quantize(weight: Tensor, format: str, *, group_size: int = 64) -> QuantizedWeight:
    """Round `weight[out, in]` to "int8" or "int4", with a float16 scale and offset for each group along `in`.

    `group_size` is a multiple of 16, and the last group may be shorter. No weight moves by more than half
    its group's scale.
    """
    checks = Checks("quantize")
    checks.float_tensor("weight", weight)
    checks.shape("weight", weight.shape, ("out", "in"))
    checks.choice("format", format, tuple(BITS))
    checks.integer("group_size", group_size, 16, 2**20)
    if group_size % 16:
        checks.fail("group_size", "be a multiple of 16", group_size)
    return quantize_onto(weight.device, weight, format, int(group_size), "weight")


def format_of(name: str, group_size: int) -> Format:
    return Format(BITS[name], 16 if group_size % BLOCK else group_size, offsets=True)


@torch.no_grad()
def quantize_onto(device: Any, weight: Tensor, name: str, group_size: int, label: str) -> QuantizedWeight:
    """A strip of rows at a time, so that `device` never holds the whole unquantised matrix."""
    (rows, width), format = weight.shape, format_of(name, group_size)
    data = torch.zeros(rows, Layout.of(format, width).words, dtype=torch.int32, device=device)
    if not weight.numel() or data.is_meta:
        return QuantizedWeight(data, width, format)
    for strip in reference.strips(rows, width, data.device):
        values = weight[strip].to(device).float()
        groups = F.pad(values, (0, -width % group_size), "replicate").unflatten(1, (-1, group_size))
        lowest, highest = groups.aminmax(dim=2, keepdim=True)
        offsets = _in_float16(lowest, -math.inf)
        scales = _in_float16((highest - offsets) / (2**format.bits - 1), math.inf)
        if not (entries := torch.cat((scales, offsets), 2)).isfinite().all():
            got = f"a magnitude of {float(values.abs().max())}"
            Checks("quantize").fail(label, "be finite, and within the range of float16", got)
        codes = ((groups - offsets) / scales.float().clamp(min=2**-24)).round().clamp(0, 2**format.bits - 1)
        entries = entries.repeat_interleave(group_size // format.group, 1)[:, : cdiv(width, format.group)]
        data[strip] = reference.pack(format, codes.flatten(1)[:, :width].to(torch.uint8), entries)
    return QuantizedWeight(data, width, format)


def _in_float16(x: Tensor, towards: float) -> Tensor:
    """Rounded one way, so that the codes still span the whole group."""
    rounded = x.half()
    overshot = rounded > x if towards < 0 else rounded < x
    return torch.where(overshot, rounded.nextafter(rounded.new_tensor(towards)), rounded)
