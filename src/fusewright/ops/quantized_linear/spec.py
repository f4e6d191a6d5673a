from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fusewright.ops.quantized_linear import QuantizedWeight, quantize, quantized_linear, reference
from fusewright.runtime.spec import Random, Spec, Workload


def inputs(random: Random, rows: int, width: int, outputs: int, bits: int) -> tuple[Any, ...]:
    weight = Random(torch.float32, random.device).weight(outputs, width)
    return random(rows, width), quantize(weight, f"int{bits}"), random(outputs)


def cost(size: int, rows: int, width: int, outputs: int, bits: int) -> tuple[int, int]:
    weight_bytes = outputs * width * (2 * bits + 1) // 16  # the scales cost half a bit a weight
    return size * rows * (width + outputs) + weight_bytes, 2 * rows * width * outputs


def eager(x: Tensor, qweight: QuantizedWeight, bias: Tensor) -> Tensor:
    return F.linear(x, reference.unpack(qweight.data, qweight.width, qweight.format).to(x.dtype), bias)


SPEC = Spec(
    quantized_linear,
    dims=("rows", "width", "outputs", "bits"),
    inputs=inputs,
    cases=((1, 600, 77, 8), (9, 77, 30, 8), (2, 77, 30, 4), (3, 600, 37, 4), (17, 600, 77, 4)),
    workloads=tuple(Workload((rows, 1536, 8960, bits)) for rows in (1, 8) for bits in (4, 8)),
    cost=cost,
    eager=eager,
    differentiable=True,
)
