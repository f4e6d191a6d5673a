"""The linear layers of a patched model: those that share an input, and the gated MLP.

A fusion bypasses the layers that it covers, so each call first checks that none is hooked or wrapped.
"""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fusewright.hf import lora_layers
from fusewright.hf.lora import lora_linears, lora_mlp
from fusewright.hf.lora_gemms import Projection
from fusewright.nn.plain import is_dense_linear
from fusewright.ops import swiglu, swiglu_mlp
from fusewright.runtime.backend import requested_backend
from fusewright.runtime.compat import is_transformed


def project(layers: Sequence[Any], x: Tensor) -> tuple[Tensor, ...]:
    """Each layer's output. With at least 2 × hidden_size tokens, it pays to run them as one GEMM."""
    if projections := with_lora(layers, x):
        return lora_linears(x, projections)
    if len(layers) == 1 or x.numel() < 2 * x.shape[-1] ** 2 or not _can_concatenate(layers):
        return tuple(layer(x) for layer in layers)
    weight = torch.cat([layer.weight for layer in layers])
    bias = None if layers[0].bias is None else torch.cat([layer.bias for layer in layers])
    *others, v = F.linear(x, weight, bias).split([layer.weight.shape[0] for layer in layers], -1)
    return *others, v.contiguous()  # attention saves v, and a view would keep q and k alive too


def gated_mlp(gate: Any, up: Any, down: Any, x: Tensor, activation: str) -> Tensor:
    if _recomputes_activation((gate, up, down)):
        return swiglu_mlp(x, gate.weight, up.weight, down.weight, activation=activation)
    if projections := with_lora((gate, up, down), x):
        return lora_mlp(x, projections, activation)
    return down(swiglu(gate(x), up(x), activation=activation))


def describe(layers: Sequence[Any], is_mlp: bool) -> tuple[str, str | None]:
    """For the report: what to add to the description of their module, and why part of it runs unfused."""
    if any(map(lora_layers.is_lora, layers)):
        reasons = [found for found in map(lora_layers.read, layers) if isinstance(found, str)]
        return ("", f"its LoRA is left to PEFT, because {reasons[0]}") if reasons else (" + LoRA", None)
    if not is_mlp or _recomputes_activation(layers):
        return "", None
    return "", "a projection has a bias, an adapter or a hook, so the activation is saved and not recomputed"


def with_lora(layers: Sequence[Any], x: Tensor) -> list[Projection] | None:
    """None unless some have LoRA, and all can be fused. Tracers and the reference backend get PEFT's code."""
    if torch.compiler.is_compiling() or not any(map(lora_layers.is_lora, layers)):
        return None
    if type(x) is not Tensor or is_transformed() or requested_backend() == "reference":
        return None
    projections = [found for found in map(lora_layers.read, layers) if not isinstance(found, str)]
    return projections if len(projections) == len(layers) else None


def _can_concatenate(layers: Sequence[Any]) -> bool:
    trained = all(is_dense_linear(layer) and layer.weight.requires_grad for layer in layers)
    return trained and len({layer.bias is None for layer in layers}) == 1


def _recomputes_activation(layers: Sequence[Any]) -> bool:
    """Whether the MLP's projections are plain, bias-free linears, so that it can run as one op."""
    return all(is_dense_linear(layer) and layer.bias is None for layer in layers)
