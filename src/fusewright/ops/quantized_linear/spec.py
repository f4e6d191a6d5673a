from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fusewright.ops.quantized_linear import QuantizedWeight, quantize, quantized_linear, reference
from fusewright.runtime.spec import Random, Spec, Workload


def inputs(random: Random, M: int, K: int, N: int, bits: int) -> tuple[Any, ...]:
    weight = Random(torch.float32, random.device).weight(N, K)
    return random(M, K), quantize(weight, f"int{bits}"), random(N)


def cost(itemsize: int, M: int, K: int, N: int, bits: int) -> tuple[int, int]:
    weight_bytes = N * K * (2 * bits + 1) // 16  # the scales cost half a bit per weight
    return itemsize * M * (K + N) + weight_bytes, 2 * M * K * N


def eager(x: Tensor, qweight: QuantizedWeight, bias: Tensor) -> Tensor:
    return F.linear(x, reference.to_float32(qweight.data, qweight.width, qweight.format).to(x.dtype), bias)


SPEC = Spec(
    quantized_linear,
    dims=("tokens", "in_features", "out_features", "bits"),
    inputs=inputs,
    cases=((1, 600, 77, 8), (9, 77, 30, 8), (2, 77, 30, 4), (3, 600, 37, 4), (17, 600, 77, 4)),
    workloads=tuple(Workload((M, 1536, 8960, bits)) for M in (1, 8) for bits in (4, 8)),
    cost=cost,
    eager=eager,
    differentiable=True,
)
