"""The prompt path for few tokens, where the GPU waits for the host.

A call of cuBLAS costs the host as much as three of our launches. So our own kernels take a layer's seven
products, in four launches that are set up once for all layers.
"""

from collections.abc import Sequence
from functools import partial

from torch import Tensor

from fusewright.llm.cache import Span
from fusewright.llm.fused.kernels import linear_launcher
from fusewright.llm.fused.prompt import PromptSteps
from fusewright.llm.weights import Layer, Linear, Model
from fusewright.ops.common.projection import Tile
from fusewright.ops.gate_up_swiglu import kernels as gate_up
from fusewright.ops.qkv_projection import kernels as qkv
from fusewright.ops.rms_norm import kernels as rms_norm
from fusewright.runtime.target import target_of

MOST_WORK = 2**33  # tokens × weights of gate and up. Past this, cuBLAS saves an H100 more than it costs.
# The same for every length, so that none compiles again. A product with few outputs gets more blocks.
WIDE, NARROW = Tile(64, 64, 64, num_warps=4, num_stages=4), Tile(64, 32, 128, num_warps=4, num_stages=4)


def prompt_steps(model: Model, spans: Sequence[Span]) -> PromptSteps:
    c, tokens = model.config, sum(len(piece.tokens) for piece in spans)
    parts = (part for layer in model.layers for part in vars(layer).values())
    short = (
        model.dtype.itemsize == 2
        and 2 * tokens * c.width * c.hidden <= MOST_WORK
        and all(isinstance(part.weight, Tensor) for part in parts if isinstance(part, Linear))
    )
    return (ShortPromptSteps if short else PromptSteps)(model, spans)


class ShortPromptSteps(PromptSteps):
    def __init__(self, model: Model, spans: Sequence[Span]) -> None:
        super().__init__(model, spans)
        c, first, tokens = model.config, model.layers[0], len(self.tokens)
        weights, new = (first.q.weight, first.k.weight, first.v.weight), partial(model.norm.new_empty, tokens)
        self._normed, self._gated = new(c.width), new(c.hidden)
        self._q, self._k, self._v = (new(len(weight)) for weight in weights)
        self._views = {id(x): PromptSteps._heads(self, x) for x in (self._q, self._k, self._v)}

        roomy = target_of(model.device).has_large_smem
        wide, narrow = (tile if roomy else tile._replace(num_stages=2) for tile in (WIDE, NARROW))
        self._norm = rms_norm.launcher(self._normed, c.eps)
        self._qkv = qkv.launcher(self._normed, weights, tile=wide)
        self._gate_up = gate_up.launcher(self._normed, first.gate.weight, first.up.weight, tile=wide)
        self._out, self._down = (
            linear_launcher(tokens, linear.weight, c.eps, narrow) for linear in (first.out, first.down)
        )

    def norm_qkv(self, x: Tensor, layer: Layer) -> tuple[Tensor, Tensor, Tensor]:
        q, k, v, results = layer.q, layer.k, layer.v, (self._q, self._k, self._v)
        self._norm(x, layer.attention_norm, self._normed, None, None, None)
        self._qkv(self._normed, None, q.weight, k.weight, v.weight, q.bias, k.bias, v.bias, *results)
        return results

    def project_add(self, x: Tensor, linear: Linear, residual: Tensor) -> Tensor:
        launch = self._down if x is self._gated else self._out
        launch(x, None, linear.weight, linear.bias, residual, residual)
        return residual

    def norm_gate_up(self, x: Tensor, layer: Layer) -> Tensor:
        gate, up = layer.gate, layer.up
        self._norm(x, layer.mlp_norm, self._normed, None, None, None)
        self._gate_up(self._normed, None, gate.weight, up.weight, gate.bias, up.bias, self._gated, None)
        return self._gated

    def _heads(self, x: Tensor) -> Tensor:
        return self._views[id(x)]
