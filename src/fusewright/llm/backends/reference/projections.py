"""The projections as PyTorch GEMMs and our row-wise ops. On a GPU the GEMMs are cuBLAS's."""

from typing import Any

import torch.nn.functional as F
from torch import Tensor

from fusewright.llm.models.spec import Activation
from fusewright.llm.models.weights import MLP, Linear, Mixer, Model, OutputLinear, PerLayerMLP, RMSNorm
from fusewright.ops.quantized_linear import QuantizedWeight, quantized_linear
from fusewright.ops.rms_norm import rms_norm
from fusewright.ops.swiglu import swiglu
from fusewright.runtime.layout import upcast


class TorchProjections:
    def __init__(self, model: Model) -> None:
        self.model = model

    def norm_inputs(self, x: Tensor, mixer: Mixer) -> tuple[Tensor, ...]:
        x = apply_norm(x, mixer.norm)
        return tuple(apply_linear(x, linear) for linear in mixer.inputs)

    def norm_gate_up(self, x: Tensor, mlp: MLP) -> Tensor:
        x = apply_norm(x, mlp.norm)
        return _glu(apply_linear(x, mlp.gate), apply_linear(x, mlp.up), mlp.activation)

    def gate_per_layer(self, x: Tensor, inputs: Tensor, mlp: PerLayerMLP) -> Tensor:
        return _glu(apply_linear(x, mlp.gate), inputs[:, mlp.layer_index], mlp.activation)

    def add_linear(self, residual: Tensor, x: Tensor, linear: OutputLinear) -> Tensor:
        if linear.is_plain and isinstance(linear.weight, Tensor):
            if linear.bias is not None:
                residual += linear.bias
            return residual.addmm_(x, linear.weight.T)
        x = apply_linear(x, linear)
        residual.add_(
            x if linear.post_norm is None else apply_norm(x, linear.post_norm), alpha=linear.multiplier
        )
        return residual if linear.layer_scalar is None else residual.mul_(linear.layer_scalar)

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
    return rms_norm(x, upcast(norm.weight) + norm.offset if norm.offset else norm.weight, norm.eps)


def apply_linear(x: Tensor, linear: Linear) -> Tensor:
    gemm: Any = quantized_linear if isinstance(linear.weight, QuantizedWeight) else F.linear
    return gemm(x, linear.weight, linear.bias)


def _glu(gate: Tensor, up: Tensor, activation: Activation) -> Tensor:
    return swiglu(gate, up) if activation == "silu" else F.gelu(gate, approximate="tanh").mul_(up)
