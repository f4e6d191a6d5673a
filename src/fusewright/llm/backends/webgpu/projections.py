"""The projections as GEMVs or GEMMs, with their norms and epilogues."""

from typing import Any

from fusewright.llm.backends.webgpu.model import WebGPUModel
from fusewright.llm.models.weights import MLP, GatedDelta, Linear, Mixer, OutputLinear, PerLayerMLP, RMSNorm
from fusewright.webgpu import Tensor
from fusewright.webgpu.ops.gemm import GATE_ACTIVATIONS, Factor, Projection
from fusewright.webgpu.ops.rowwise import Norm, apply_norm, run_per_row

GATED_UNITS = {activation: unit for unit, activation in GATE_ACTIVATIONS.items()}


class WebGPUProjections:
    """For a few rows, each is one dispatch. A norm after a branch is a second."""

    def __init__(self, model: WebGPUModel) -> None:
        self.model = model

    def norm_inputs(self, x: Tensor, mixer: Mixer) -> tuple[Tensor, ...]:
        """A gated delta layer gets one tensor four times, with all its inputs: a shader has few bindings."""
        return tuple(self._project(x, mixer.norm, *mixer.inputs, joined=isinstance(mixer, GatedDelta)))

    def norm_qk(self, q: Tensor, k: Tensor, q_norm: RMSNorm, k_norm: RMSNorm) -> tuple[Tensor, Tensor]:
        engine = self.model.engine
        return apply_norm(engine, q, _norm(q_norm)), apply_norm(engine, k, _norm(k_norm))

    def norm_gate_up(self, x: Tensor, mlp: MLP) -> Tensor:
        return self._project(x, mlp.norm, mlp.gate, mlp.up, activation=GATED_UNITS[mlp.activation])[0]

    def gate_per_layer(self, x: Tensor, inputs: Tensor, mlp: PerLayerMLP) -> Tensor:
        _, num_layers, size = inputs.shape
        factor = Factor(inputs, stride=num_layers * size, offset=mlp.layer_index * size)
        return self._project(x, None, mlp.gate, activation=mlp.activation, factor=factor)[0]

    def add_linear(self, residual: Tensor, x: Tensor, linear: OutputLinear) -> Tensor:
        if linear.post_norm is None and linear.layer_scalar is None:
            return self._project(x, None, linear, scale=linear.multiplier, residual=residual)[0]
        branch = self.linear(x, linear)
        return self.add_branch(residual, branch, linear.post_norm, linear.multiplier, linear.layer_scalar)

    def norm_logits(self, x: Tensor) -> Tensor:
        spec, weights = self.model.spec, self.model.weights
        epilogue = {"scale": spec.logit_scale, "softcap": spec.logit_softcap}
        return self._project(x, weights.norm, weights.lm_head, **epilogue)[0]

    def linear(self, x: Tensor, linear: Linear, scale: float = 1.0) -> Tensor:
        return self._project(x, None, linear, scale=scale)[0]

    def add_branch(
        self, residual: Tensor, x: Tensor, norm: RMSNorm | None, multiplier: float = 1.0,
        layer_scalar: Tensor | None = None, scale: float = 1.0,
    ) -> Tensor:  # fmt: skip
        """See `shaders/add_branch.wgsl`."""
        reads, uniforms = {"layer_scalar": layer_scalar}, {"multiplier": float(multiplier), "scale": scale}
        if norm is not None:
            reads["weight"] = norm.weight
            uniforms |= {"eps": float(norm.eps), "weight_offset": float(norm.offset)}
        run_per_row(self.model.engine, "add_branch", x, reads, {"residual": residual}, uniforms)
        return residual

    def _project(self, x: Tensor, norm: RMSNorm | None, *linears: Linear, **options: Any) -> list[Tensor]:
        projections = [Projection(linear.weight, linear.bias) for linear in linears]
        fused_norm = None if norm is None else _norm(norm)
        return self.model.engine.project(x, projections, norm=fused_norm, op="generate", **options)


def _norm(norm: RMSNorm) -> Norm:
    return Norm(norm.weight, norm.eps, norm.offset)
