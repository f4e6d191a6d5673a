"""Fused LoRA: one autograd node for the layers that share an input, and one for a whole gated MLP."""

from collections.abc import Sequence
from itertools import compress
from typing import Any

import torch
from torch import Tensor

from fusewright.hf.lora_gemms import Backward, Projection, Saved, finish, reference, start
from fusewright.ops.common.linear import as_matrix
from fusewright.ops.swiglu import swiglu
from fusewright.ops.swiglu_mlp import activation_gradients
from fusewright.runtime.autocast import autocast_like_linear
from fusewright.runtime.backend import call_with_backend, requested_backend
from fusewright.runtime.compat import bare_apply
from fusewright.runtime.layout import without_autocast


def lora_linears(x: Tensor, layers: Sequence[Projection]) -> tuple[Tensor, ...]:
    """Each layer's output."""
    (x,) = autocast_like_linear(x)
    layers, parameters = _prepare(layers, x.dtype)
    return _apply_linears(layers, x, *parameters)


def lora_mlp(x: Tensor, layers: Sequence[Projection], activation: str) -> Tensor:
    """The gated MLP of the gate, up and down `layers`. Its activation is recomputed, and not saved."""
    (x,) = autocast_like_linear(x)
    layers, parameters = _prepare(layers, x.dtype)
    out, hidden = _apply_mlp((layers, activation), x, *parameters)
    # Checkpointing stops recomputing once the last tensor is saved, so out here this GEMM runs only once.
    finish([out.detach()], hidden, layers[2:])
    return out


def _prepare(layers: Sequence[Projection], dtype: torch.dtype) -> tuple[list[Projection], list[Any]]:
    """The layers with their biases in `dtype`, and all that may need a gradient."""
    cast = [
        p if p.bias is None or p.bias.dtype == dtype else p._replace(bias=p.bias.to(dtype)) for p in layers
    ]
    return cast, [tensor for layer in cast for tensor in (layer.bias, layer.a, layer.b)]


def _flatten(saved: Sequence[Saved]) -> list[Any]:
    return [tensor for layer in saved for tensor in layer]


def _unflatten(tensors: Sequence[Any]) -> list[Saved]:
    return [Saved(*tensors[i : i + 3]) for i in range(0, len(tensors), 3)]


def _differentiable_gradients(ctx: Any, x: Tensor, outs: Sequence[Tensor], grads: Sequence[Tensor]) -> Any:
    """For `create_graph`, where `outs` were recomputed in PyTorch."""
    inputs = list(compress([None, x, *_prepare(ctx.layers, x.dtype)[1]], ctx.needs_input_grad))
    used = [out.requires_grad for out in outs]
    outs, grads = list(compress(outs, used)), list(compress(grads, used))
    found = iter(torch.autograd.grad(outs, inputs, grads, create_graph=True))  # type: ignore[arg-type]
    return tuple(next(found) if need else None for need in ctx.needs_input_grad)


class LoraLinears(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, layers: Sequence[Projection], x: Tensor, *_: Any) -> tuple[Tensor, ...]:
        outs, stacked_a, saved = start(x, layers)
        finish(outs, x, layers)
        ctx.layers = layers  # and not saved, or offloading would copy the frozen weights
        ctx.save_for_backward(x, stacked_a, *_flatten(saved))
        return tuple(outs)

    @staticmethod
    @without_autocast
    def backward(ctx: Any, *grads: Tensor) -> Any:
        x, stacked_a, *rest = ctx.saved_tensors
        layers, saved, needs = ctx.layers, _unflatten(rest), ctx.needs_input_grad
        if torch.is_grad_enabled():
            outs = [reference(x, layer, kept.mask) for layer, kept in zip(layers, saved, strict=True)]
            return _differentiable_gradients(ctx, x, outs, grads)
        backward = Backward(grads, layers, stacked_a, saved)
        grad_x = backward.input_gradient().view(x.shape) if needs[1] else None
        return None, grad_x, *backward.parameter_gradients(as_matrix(x), needs[2:])


class LoraMLP(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, options: tuple[Sequence[Projection], str], x: Tensor, *_: Any
    ) -> tuple[Tensor, Tensor]:
        """The output without the down projection's base product, and that product's input."""
        layers, activation = ctx.layers, ctx.activation = options
        rows = as_matrix(x)
        (gate, up), stacked_a, saved = start(rows, layers[:2])
        finish((gate, up), rows, layers[:2])
        hidden = swiglu(gate, up, activation=activation).view(*x.shape[:-1], gate.shape[1])
        (out,), down_a, down_saved = start(hidden, layers[2:])
        ctx.backend = requested_backend()  # the backward pass runs in autograd's thread
        ctx.save_for_backward(x, gate, up, stacked_a, down_a, *_flatten(saved + down_saved))
        ctx.mark_non_differentiable(hidden)
        ctx.set_materialize_grads(False)
        return out, hidden

    @staticmethod
    @without_autocast
    def backward(ctx: Any, grad: Tensor | None, _: None) -> Any:
        x, gate, up, stacked_a, down_a, *rest = ctx.saved_tensors
        layers, saved, needs = ctx.layers, _unflatten(rest), ctx.needs_input_grad
        if grad is None:
            return (None,) * len(needs)
        if torch.is_grad_enabled():
            gate, up = (reference(x, layers[i], saved[i].mask) for i in range(2))
            out = reference(swiglu(gate, up, activation=ctx.activation), layers[2], saved[2].mask)
            return _differentiable_gradients(ctx, x, [out], [grad])

        down, down_needs = Backward([grad], layers[2:], down_a, saved[2:]), needs[8:]
        options = down_needs[1], ctx.activation  # only the gradient of `a` needs the activation
        *grads, hidden = call_with_backend(
            ctx.backend, activation_gradients, *down.input_gradient_factors(), gate, up, *options
        )
        down_grads = down.parameter_gradients(hidden, down_needs)
        del hidden
        inputs = Backward(grads, layers[:2], stacked_a, saved[:2])
        grad_x = inputs.input_gradient().view(x.shape) if needs[1] else None
        return None, grad_x, *inputs.parameter_gradients(as_matrix(x), needs[2:8]), *down_grads


_apply_linears, _apply_mlp = bare_apply(LoraLinears), bare_apply(LoraMLP)
