"""The projections of a prefill that replays no graph."""

from collections.abc import Callable

import torch
from torch import Tensor

from fusewright.llm.backends.cuda import joint_qk_norm
from fusewright.llm.backends.cuda.buffers import Buffers
from fusewright.llm.backends.cuda.experts import ExpertsPlanner
from fusewright.llm.backends.cuda.projections import dense
from fusewright.llm.backends.cuda.projections.dense import fusion_of
from fusewright.llm.backends.cuda.residual import PendingAdd
from fusewright.llm.backends.reference.projections import TorchProjections
from fusewright.llm.models.weights import MLP, Mixer, Model, MoE, OutputLinear, RMSNorm
from fusewright.ops.common.projection import Tile
from fusewright.ops.gate_up_swiglu import kernels as gate_up
from fusewright.ops.qkv_projection import kernels as qkv
from fusewright.ops.rms_norm import kernels as rms_norm
from fusewright.runtime.launch import Launch
from fusewright.runtime.target import target_of

# The same for every prompt length, so that none compiles again. Few outputs get narrower tiles.
WIDE_TILE, NARROW_TILE = (
    Tile(64, 64, 64, num_warps=4, num_stages=4),
    Tile(64, 32, 128, num_warps=4, num_stages=4),
)


class PrefillProjections(TorchProjections):
    def __init__(self, model: Model) -> None:
        super().__init__(model)
        self._experts = ExpertsPlanner(with_shared=False)

    def routed_experts(self, x: Tensor, router_x: Tensor, moe: MoE) -> Tensor:
        experts = self._experts.plan(x, moe)
        experts.route(router_x, None)
        experts.mix(x, None, None, out := torch.empty_like(x))
        return out


class ShortPrefillProjections(PrefillProjections):
    """For a prefill that is bound by the host, where one cuBLAS call costs as much as three of our launches.

    A layer's seven GEMMs take four launches, and layers of one shape share their `Launch` objects.
    """

    def __init__(self, model: Model, num_tokens: int) -> None:
        super().__init__(model)
        like = model.norm.weight
        self._buffers = Buffers(num_tokens, like.dtype, like.device, zeroed=False)
        self._launches: dict[tuple[object, ...], Launch] = {}
        tiles = (WIDE_TILE, NARROW_TILE)
        if not target_of(like.device).has_large_smem:
            tiles = (WIDE_TILE._replace(num_stages=2), NARROW_TILE._replace(num_stages=2))
        self._wide, self._narrow = tiles

    def norm_inputs(self, x: Tensor, mixer: Mixer) -> tuple[Tensor, ...]:
        x, outs = self._norm(x, mixer.norm), self._buffers.inputs(mixer)
        weights, biases = zip(*((linear.weight, linear.bias) for linear in mixer.inputs), strict=True)
        launch = self._cached(("inputs", id(outs)), lambda: qkv.launcher(x, weights, tile=self._wide))
        launch(x, None, weights, biases, outs)
        return outs

    def norm_qk(self, q: Tensor, k: Tensor, q_norm: RMSNorm, k_norm: RMSNorm) -> tuple[Tensor, Tensor]:
        outs = self._buffers.get("q_normed", q.shape[1]), self._buffers.get("k_normed", k.shape[1])
        key = ("qk_norm", q.shape, k.shape, q_norm.eps)
        launch = self._cached(key, lambda: joint_qk_norm.launcher(q, k, q_norm, use_pdl=False))
        launch(q, k, q_norm.weight, k_norm.weight, *outs)
        return outs

    def norm_gate_up(self, x: Tensor, mlp: MLP) -> Tensor:
        x, gate, up = self._norm(x, mlp.norm), mlp.gate, mlp.up
        out, fusion = self._buffers.get("activated", gate.weight.shape[0]), fusion_of(None, mlp.activation)
        launch = self._cached(
            ("gate_up", id(out), gate.bias is None, fusion),
            lambda: gate_up.launcher(x, gate.weight, up.weight, fusion=fusion, tile=self._wide),
        )
        launch(x, None, gate.weight, up.weight, gate.bias, up.bias, out, None)
        return out

    def add_linear(self, residual: Tensor, x: Tensor, linear: OutputLinear) -> Tensor:
        weight, bias, is_plain = linear.weight, linear.bias, linear.is_plain
        key = ("linear", weight.shape, bias is None, is_plain)
        launch = self._cached(key, lambda: dense.launcher(x, [weight], self._narrow))
        if is_plain:
            launch(x, None, (weight,), (bias,), residual, (residual,))
            return residual
        pending = PendingAdd(self._buffers.get("sums", 1, len(weight), dtype=torch.float32), linear)
        launch(x, None, (weight,), (None,), None, (pending.sums,))
        add = self._cached(("add", pending.kind), lambda: pending.launcher(None, use_pdl=False))
        add(*pending.arguments(residual, None, None))
        return residual

    def _norm(self, x: Tensor, norm: RMSNorm | None) -> Tensor:
        if norm is None:
            return x
        out = self._buffers.get("normed", self.model.spec.hidden_size)
        launch = self._cached(("norm", norm.eps), lambda: rms_norm.launcher(x, norm.eps, offset=norm.offset))
        launch(x, norm.weight, out, None, None, None)
        return out

    def _cached(self, key: tuple[object, ...], plan: Callable[[], Launch]) -> Launch:
        return self._launches.get(key) or self._launches.setdefault(key, plan())
