"""`QuantizedWeight`, and round-to-nearest quantisation."""

import math
from dataclasses import dataclass, replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fusewright.ops.quantized_linear import reference
from fusewright.ops.quantized_linear.format import BLOCK_SIZE, Format, Layout
from fusewright.runtime.checks import Checks
from fusewright.runtime.layout import cdiv

BITS = {"int8": 8, "int4": 4}


@dataclass(frozen=True, eq=False)
class QuantizedWeight:
    """An `[out, in]` matrix from `quantize`. `data` holds a row of packed words for each of its rows."""

    data: Tensor
    width: int  # in_features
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
    return Format(BITS[name], 16 if group_size % BLOCK_SIZE else group_size, offsets=True)


@torch.no_grad()
def quantize_onto(device: Any, weight: Tensor, name: str, group_size: int, label: str) -> QuantizedWeight:
    """Quantise a chunk of rows at a time, so that `device` never holds the whole unquantised matrix.

    `name` is a key of `BITS`, and `label` names the weight in errors.
    """
    (out_features, in_features), format = weight.shape, format_of(name, group_size)
    data = torch.zeros(out_features, Layout.of(format, in_features).words, dtype=torch.int32, device=device)
    if not weight.numel() or data.is_meta:
        return QuantizedWeight(data, in_features, format)
    num_groups = cdiv(in_features, format.group)
    for rows in reference.row_chunks(out_features, in_features, data.device):
        values = weight[rows].to(device).float()
        groups = F.pad(values, (0, -in_features % group_size), "replicate").unflatten(1, (-1, group_size))
        group_min, group_max = groups.aminmax(dim=2, keepdim=True)
        offsets = _round_to_float16(group_min, -math.inf)
        scales = _round_to_float16((group_max - offsets) / (2**format.bits - 1), math.inf)
        if not (qparams := torch.cat((scales, offsets), 2)).isfinite().all():
            got = f"a magnitude of {float(values.abs().max())}"
            Checks("quantize").fail(label, "be finite, and within the range of float16", got)
        codes = ((groups - offsets) / scales.float().clamp(min=2**-24)).round().clamp(0, 2**format.bits - 1)
        qparams = qparams.repeat_interleave(group_size // format.group, 1)[:, :num_groups]
        data[rows] = reference.pack(format, codes.flatten(1)[:, :in_features].to(torch.uint8), qparams)
    return QuantizedWeight(data, in_features, format)


def _round_to_float16(x: Tensor, towards: float) -> Tensor:
    """Directed rounding, so that the codes still span the whole range of the group."""
    rounded = x.half()
    overshot = rounded > x if towards < 0 else rounded < x
    return torch.where(overshot, rounded.nextafter(rounded.new_tensor(towards)), rounded)
