"""`QuantizedWeight`, and round-to-nearest quantisation."""

import math
from dataclasses import dataclass, replace
from itertools import product
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fusewright.ops.quantized_linear import reference
from fusewright.ops.quantized_linear.format import BLOCK_SIZE, Format, Layout
from fusewright.runtime.checks import Checks
from fusewright.runtime.layout import cdiv

FORMATS = {
    "int8": Format(8, 64, offsets=True),
    "int4": Format(4, 64, offsets=True),
    "fp8": Format(8, 64, values="e4m3", scale_type="float32"),
}
# How far, in steps, a group's weights may reach below its first code and above its last. No step grows.
_OVERHANGS = [ends for ends in product((0.0, 0.25, 0.5, -0.25), repeat=2) if sum(ends) >= 0]


@dataclass(frozen=True, eq=False)
class QuantizedWeight:
    """A quantised `[out, in]` matrix, as `quantize` returns it and `quantized_linear` takes it.

    `data` holds a row of packed words for each of its rows.
    """

    data: Tensor
    width: int  # in_features
    format: Format

    @property
    def shape(self) -> torch.Size:
        """`[out, in]`, the shape of the matrix that it represents."""
        return torch.Size((self.data.shape[0], self.width))

    @property
    def device(self) -> torch.device:
        """The device that holds the packed data."""
        return self.data.device

    @property
    def nbytes(self) -> int:
        """The size of the packed data in bytes, scales included."""
        return self.data.nbytes

    def to(self, device: torch.device | str) -> "QuantizedWeight":
        """Return the same matrix on another device."""
        if isinstance(device, torch.dtype):
            Checks("QuantizedWeight.to").fail("device", "be a device", device, TypeError)
        return replace(self, data=self.data.to(device))

    def __repr__(self) -> str:
        return f"QuantizedWeight({list(self.shape)}, {self.format.bits} bits, {self.device})"


def quantize(weight: Tensor, format: str, *, group_size: int = 64) -> QuantizedWeight:
    """Round `weight[out, in]` to "int8", "int4" or "fp8", with a scale for each group along `in`.

    `group_size` is a multiple of 16, and the last group may be shorter. The integer formats have a float16
    scale and offset, and no weight moves by more than half its group's scale. "fp8" is e4m3, with a float32
    scale.
    """
    checks = Checks("quantize")
    checks.float_tensor("weight", weight)
    checks.shape("weight", weight.shape, ("out", "in"))
    checks.choice("format", format, tuple(FORMATS))
    checks.integer("group_size", group_size, 16, 2**20)
    if group_size % 16:
        checks.fail("group_size", "be a multiple of 16", group_size)
    return quantize_onto(weight.device, weight, format, int(group_size), "weight")


def format_of(name: str, group_size: int) -> Format:
    return FORMATS[name]._replace(group=16 if group_size % BLOCK_SIZE else group_size)


@torch.no_grad()
def quantize_onto(device: Any, weight: Tensor, name: str, group_size: int, label: str) -> QuantizedWeight:
    """Quantise a chunk of rows at a time, so that `device` never holds the whole unquantised matrix.

    `name` is a key of `FORMATS`, and `label` names the weight in errors.
    """
    (out_features, in_features), format = weight.shape, format_of(name, group_size)
    data = torch.zeros(out_features, Layout.of(format, in_features).words, dtype=torch.int32, device=device)
    if not weight.numel() or data.is_meta:
        return QuantizedWeight(data, in_features, format)
    num_groups = cdiv(in_features, format.group)
    for rows in reference.row_chunks(out_features, in_features, data.device):
        values = weight[rows].to(device).float()
        groups = F.pad(values, (0, -in_features % group_size), "replicate").unflatten(1, (-1, group_size))
        codes, qparams = _to_e4m3(groups) if format.values == "e4m3" else _to_integers(groups, format.bits)
        if not qparams.isfinite().all():
            got = f"a magnitude of {float(values.abs().max())}"
            Checks("quantize").fail(label, f"be finite, and within the range of {format.scale_type}", got)
        qparams = qparams.repeat_interleave(group_size // format.group, 1)[:, :num_groups]
        data[rows] = reference.pack(format, codes.flatten(1)[:, :in_features], qparams)
    return QuantizedWeight(data, in_features, format)


def _to_e4m3(groups: Tensor) -> tuple[Tensor, Tensor]:
    largest = groups.new_full((), torch.finfo(torch.float8_e4m3fn).max)
    scales = (groups.abs().amax(2, keepdim=True) / largest).clamp(min=torch.finfo(torch.float32).tiny)
    return (groups / scales).to(torch.float8_e4m3fn).view(torch.uint8), scales


def _to_integers(groups: Tensor, bits: int) -> tuple[Tensor, Tensor]:
    steps, (low, high) = 2**bits - 1, groups.aminmax(dim=2, keepdim=True)
    if bits == 4:
        low, high = _search_range(groups, low, high, steps)
    offsets = _round_to_float16(low, -math.inf)
    # CUDA would multiply by a scalar's reciprocal, and so round some scales differently from a CPU.
    scales = _round_to_float16((high - offsets) / high.new_full((), steps), math.inf)
    codes = (groups - offsets).div_(scales.float().clamp(min=2**-24)).round_().clamp_(0, steps)
    return codes.to(torch.uint8), torch.cat((scales, offsets), 2)


def _search_range(groups: Tensor, low: Tensor, high: Tensor, steps: int) -> tuple[Tensor, Tensor]:
    """For each group, the values of the first and last code that leave the least squared error.

    The smallest and largest weight, `low` and `high`, stay within half a step of them. Clipping harder, with
    a least-squares fit, would take only another 1% off SmolLM2's error.
    """
    span = high - low
    unit, errors = (groups - low).div_(span.clamp(min=2**-24)), []
    for below, above in _OVERHANGS:
        exact = unit.mul(steps + below + above).sub_(below)
        errors.append(torch.linalg.vector_norm(exact.sub_(exact.round()), dim=2) / (steps + below + above))
    below, above = groups.new_tensor(_OVERHANGS)[torch.stack(errors, 2).argmin(2)].split(1, 2)
    step = span / (steps + below + above)
    return low + below * step, high - above * step


def _round_to_float16(x: Tensor, towards: float) -> Tensor:
    """Directed rounding, so that the codes still span the whole range of the group."""
    rounded = x.half()
    overshot = rounded > x if towards < 0 else rounded < x
    return torch.where(overshot, rounded.nextafter(rounded.new_tensor(towards)), rounded)
