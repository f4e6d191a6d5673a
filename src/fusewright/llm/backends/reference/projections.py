"""The projections as PyTorch GEMMs and our row-wise ops. On a GPU the GEMMs are cuBLAS's."""

import math
from collections.abc import Sequence
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from fusewright.llm.backends.reference import cpu_gemm
from fusewright.llm.models.spec import Activation
from fusewright.llm.models.weights import MLP, Linear, Mixer, Model, MoE, OutputLinear, PerLayerMLP, RMSNorm
from fusewright.ops.moe.reference import mix, route
from fusewright.ops.quantized_linear import QuantizedWeight, quantized_linear
from fusewright.ops.rms_norm import rms_norm
from fusewright.ops.swiglu import swiglu
from fusewright.runtime.layout import upcast


class TorchProjections:
    def __init__(self, model: Model) -> None:
        self.model = model

    def norm_inputs(self, x: Tensor, mixer: Mixer) -> tuple[Tensor, ...]:
        return _apply_linears(_optional_norm(x, mixer.norm), mixer.inputs)

    def norm_qk(self, q: Tensor, k: Tensor, q_norm: RMSNorm, k_norm: RMSNorm) -> tuple[Tensor, Tensor]:
        return apply_norm(q, q_norm), apply_norm(k, k_norm)

    def norm_gate_up(self, x: Tensor, mlp: MLP) -> Tensor:
        gate, up = _apply_linears(_optional_norm(x, mlp.norm), (mlp.gate, mlp.up))
        return _glu(gate, up, mlp.activation)

    def gate_per_layer(self, x: Tensor, inputs: Tensor, mlp: PerLayerMLP) -> Tensor:
        return _glu(apply_linear(x, mlp.gate), inputs[:, mlp.layer_index], mlp.activation)

    def add_linear(self, residual: Tensor, x: Tensor, linear: OutputLinear) -> Tensor:
        if linear.is_plain and isinstance(linear.weight, Tensor) and not (x.is_cpu and x.itemsize == 4):
            if linear.bias is not None:
                residual += linear.bias
            return residual.addmm_(_reordered(x, linear), linear.weight.T)
        residual.add_(_optional_norm(apply_linear(x, linear), linear.post_norm), alpha=linear.multiplier)
        return residual if linear.layer_scalar is None else residual.mul_(linear.layer_scalar)

    def add_moe(self, residual: Tensor, moe: MoE) -> Tensor:
        x = apply_norm(residual, moe.norm)
        router_x = apply_norm(residual, moe.router_norm) if moe.spec.separate_norms else x
        y = _optional_norm(self.routed_experts(x, router_x, moe), moe.routed_norm)
        if (mlp := moe.shared) is not None:
            shared = apply_linear(self.norm_gate_up(residual, mlp), mlp.down)
            shared = _optional_norm(shared, mlp.down.post_norm)
            y += shared if moe.shared_gate is None else shared * apply_linear(x, moe.shared_gate).sigmoid()
        residual += _optional_norm(y, moe.post_norm)
        return residual if moe.layer_scalar is None else residual.mul_(moe.layer_scalar)

    def routed_experts(self, x: Tensor, router_x: Tensor, moe: MoE) -> Tensor:
        """The weighted sum of the chosen experts. In 16 bits, the router's logits would often tie."""
        spec, router = moe.spec, moe.router
        bias = None if router.bias is None else upcast(router.bias)
        logits = F.linear(upcast(router_x), upcast(router.weight), bias)
        ids, weights = route(logits, spec.routing, moe.selection_bias, moe.expert_scales)
        return mix(x, ids, weights, partial(_expert, moe)).to(x.dtype)

    def norm_logits(self, x: Tensor) -> Tensor:
        spec, logits = (
            self.model.spec,
            upcast(apply_linear(apply_norm(x, self.model.norm), self.model.lm_head)),
        )
        if spec.logit_scale != 1:
            logits *= spec.logit_scale
        if (cap := spec.logit_softcap) is not None:
            logits = (logits / cap).tanh_().mul_(cap)
        return logits


def apply_norm(x: Tensor, norm: RMSNorm) -> Tensor:
    weight = upcast(norm.weight) + norm.offset if norm.offset else norm.weight
    # Finishing one row's statistics in Python saves a CPU 1 ms in a step of 30 layers.
    if x.is_cpu and x.dtype == torch.float32 and x.numel() == weight.numel():
        return (x * weight).div_(math.sqrt(float(torch.linalg.vector_norm(x)) ** 2 / x.numel() + norm.eps))
    return rms_norm(x, weight, norm.eps)


def _optional_norm(x: Tensor, norm: RMSNorm | None) -> Tensor:
    return x if norm is None else apply_norm(x, norm)


def apply_linear(x: Tensor, linear: Linear) -> Tensor:
    x = _reordered(x, linear)
    if isinstance(weight := linear.weight, cpu_gemm.StackedMatrix):
        return _add_bias(weight.gemm(x), linear)
    if isinstance(weight, QuantizedWeight):
        return quantized_linear(x, weight, linear.bias)
    return (cpu_gemm.linear if x.is_cpu else F.linear)(x, weight, linear.bias)


def _apply_linears(x: Tensor, linears: Sequence[Linear]) -> tuple[Tensor, ...]:
    if isinstance(stacked := linears[0].weight, cpu_gemm.StackedMatrix):
        products = stacked.gemm(_reordered(x, linears[0])).split_with_sizes(stacked.sizes, 1)
        return tuple(map(_add_bias, products, linears))
    return tuple(apply_linear(x, linear) for linear in linears)


def _reordered(x: Tensor, linear: Linear) -> Tensor:
    return x if linear.order is None else x.index_select(1, linear.order)


def _add_bias(y: Tensor, linear: Linear) -> Tensor:
    return y if linear.bias is None else y.add_(linear.bias)


def _expert(moe: MoE, index: int, x: Tensor) -> Tensor:
    gate, up = _apply_linears(x, (moe.gate.expert(index), moe.up.expert(index)))
    if (limit := moe.spec.swiglu_limit) is None:
        activated = _glu(gate, up, moe.spec.activation)
    else:
        g, u = upcast(gate).clamp(max=limit), upcast(up).clamp(-limit, limit)
        activated = (g * (moe.spec.swiglu_alpha * g).sigmoid() * (u + 1)).to(x.dtype)
    return apply_linear(activated, moe.down.expert(index))


def _glu(gate: Tensor, up: Tensor, activation: Activation) -> Tensor:
    return swiglu(gate, up) if activation == "silu" else F.gelu(gate, approximate="tanh").mul_(up)
