"""How a tape differentiates each method of the engine: mostly, by its public backward method."""

import functools
import inspect
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from fusewright.webgpu.core import Core
from fusewright.webgpu.ops import (
    conv,
    data,
    elementwise,
    embeddings,
    flash_attention,
    linear,
    losses,
    rotary,
    rowwise,
    sums,
)
from fusewright.webgpu.tensor import Tensor

_signature = functools.cache(inspect.signature)


@dataclass
class Call:
    method: Callable[..., Any]
    engine: Core
    arguments: dict[str, Any]  # all of them, by name, except `out`
    out: dict[str, Any]  # that one, if the method has it
    results: Sequence[Tensor] = ()

    @staticmethod
    def of(method: Callable[..., Any], engine: Core, args: tuple[Any, ...], kwargs: dict[str, Any]) -> "Call":
        bound = _signature(method).bind(engine, *args, **kwargs)
        bound.apply_defaults()
        arguments = {name: value for name, value in bound.arguments.items() if name != "self"}
        return Call(method, engine, arguments, {"out": arguments.pop("out")} if "out" in arguments else {})

    @property
    def name(self) -> str:
        return self.method.__name__

    def run(self) -> Any:
        return self.method(self.engine, **self.arguments, **self.out)


class Rule:
    """`backward_method(engine, grad_out, **arguments)` returns a new tensor for each of the `inputs`.

    If it takes them, it also gets the result as `out`, and which gradients are wanted as `output_mask`.
    """

    def __init__(self, backward_method: Callable[..., Any], inputs: str) -> None:
        self._backward_method, self._inputs = backward_method, inputs.split()
        self._accepted = _signature(backward_method).parameters
        self.reads_result = "out" in self._accepted

    def forward(self, call: Call) -> Any:
        """Make the call and set its `results`. Returns what the caller gets."""
        returned = call.run()
        call.results = _as_tuple(returned)
        return returned

    def backward(
        self, call: Call, grad_outs: Sequence[Tensor | None], wanted: Collection[str]
    ) -> dict[str, Tensor]:
        """The gradients of the `wanted` arguments. `grad_outs` has None for a result that was not used."""
        if missing := [name for name in wanted if name not in self._inputs]:
            raise RuntimeError(f"backward: {call.name} has no gradient for its {' and '.join(missing)}")
        filled = [
            grad or data.zeros(call.engine, result.shape)
            for grad, result in zip(grad_outs, call.results, strict=False)
        ]
        offered = {"out": call.results[0], "output_mask": [name in wanted for name in self._inputs]}
        extras = {name: value for name, value in offered.items() if name in self._accepted}
        grad_out = filled[0] if len(filled) == 1 else filled
        grads = self._backward_method(call.engine, grad_out, **call.arguments, **extras)
        return dict(zip(self._inputs, _as_tuple(grads), strict=True))


class _AttentionRule(Rule):
    """Keeps the dropout seed and the softmax statistics."""

    def forward(self, call: Call) -> Any:
        arguments = call.arguments
        arguments["seed"] = flash_attention.dropout_seed(arguments["seed"], arguments["dropout_p"])
        with_record = arguments.pop("with_record")
        out, record = call.results = call.method(call.engine, **arguments, with_record=True)
        arguments["record"] = record
        return (out, record) if with_record else out

    def backward(
        self, call: Call, grad_outs: Sequence[Tensor | None], wanted: Collection[str]
    ) -> dict[str, Tensor]:
        if grad_outs[1] is not None:
            raise RuntimeError("backward: attention has no gradient through its record")
        return super().backward(call, grad_outs[:1], wanted)


class _CopyRule(Rule):
    """Its result is the new contents of `dst`."""

    def forward(self, call: Call) -> None:
        call.run()
        call.results = [call.arguments["dst"]]


def _copy_backward(
    core: Core, grad_out: Tensor, src: Tensor, dst: Tensor, offset: int
) -> tuple[Tensor, Tensor]:
    grad_dst = elementwise.mul(core, grad_out, 1.0)
    data.copy(core, data.zeros(core, src.shape), grad_dst, offset)
    return core.gather(grad_out, (src.size,), [1], int(offset)), grad_dst


def _permute_backward(core: Core, grad_out: Tensor, x: Tensor, order: Sequence[int]) -> Tensor:
    return Core.permuted(core, grad_out, np.argsort(order).tolist())


def _relu_backward(core: Core, grad_out: Tensor, x: Tensor, out: Tensor) -> Tensor:
    """From the result, so that it may have overwritten `x`."""
    return elementwise.relu_backward(core, grad_out, out)


def _as_tuple(results: Any) -> tuple[Any, ...]:
    return results if isinstance(results, tuple) else (results,)


RULES: dict[Callable[..., Any], Rule] = {
    data.copy: _CopyRule(_copy_backward, "src dst"),
    Core.permuted: Rule(_permute_backward, "x"),
    elementwise.add: Rule(elementwise.add_backward, "a b"),
    elementwise.sub: Rule(elementwise.sub_backward, "a b"),
    elementwise.mul: Rule(elementwise.mul_backward, "a b"),
    elementwise.relu: Rule(_relu_backward, "x"),
    elementwise.silu: Rule(elementwise.silu_backward, "x"),
    elementwise.tanh: Rule(elementwise.tanh_backward, "x"),
    elementwise.gelu: Rule(elementwise.gelu_backward, "x"),
    elementwise.swiglu: Rule(elementwise.swiglu_backward, "gate up"),
    sums.sum: Rule(sums.sum_backward, "x"),
    linear.matmul: Rule(linear.matmul_backward, "a b"),
    linear.qkv_projection: Rule(linear.qkv_projection_backward, "x wq wk wv bq bk bv"),
    linear.gate_up_swiglu: Rule(linear.gate_up_swiglu_backward, "x w_gate w_up"),
    linear.linear_gelu: Rule(linear.linear_gelu_backward, "x weight bias"),
    conv.conv1d: Rule(conv.conv1d_backward, "x weight bias"),
    embeddings.embedding: Rule(embeddings.embedding_backward, "weight"),
    rowwise.rms_norm: Rule(rowwise.rms_norm_backward, "x weight"),
    rowwise.add_rms_norm: Rule(rowwise.add_rms_norm_backward, "x residual weight"),
    rowwise.softmax: Rule(rowwise.softmax_backward, "x"),
    rotary.rope: Rule(rotary.rope_backward, "q k"),
    flash_attention.attention: _AttentionRule(flash_attention.attention_backward, "q k v"),
    losses.mse_loss: Rule(losses.mse_loss_backward, "input target"),
    losses.cross_entropy: Rule(losses.cross_entropy_backward, "logits"),
}
