"""Fused LoRA: one autograd node for the layers that share an input, and one for a whole gated MLP."""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import compress
from typing import Any

import torch
from torch import Tensor

from fusewright.hf.lora_gemms import Backward, Group, Projection, as_rows
from fusewright.ops.swiglu import swiglu
from fusewright.ops.swiglu.reference import swiglu as swiglu_reference
from fusewright.ops.swiglu_mlp import activation_gradients
from fusewright.runtime.autocast import autocast_like_linear
from fusewright.runtime.backend import call_with_backend, requested_backend
from fusewright.runtime.compat import bare_apply
from fusewright.runtime.gradients import are_batched
from fusewright.runtime.layout import without_autocast


def lora_linears(x: Tensor, layers: Sequence[Projection]) -> tuple[Tensor, ...]:
    """Each layer's output."""
    (x,) = autocast_like_linear(x)
    layers = [_prepare(layer, x.dtype) for layer in layers]
    return _apply_linears(layers, x, *_parameters(layers))


def lora_mlp(x: Tensor, layers: Sequence[Projection], activation: str) -> Tensor:
    """The gated MLP of the gate, up and down `layers`. Its activation is recomputed, and not saved."""
    (x,) = autocast_like_linear(x)
    layers = [_prepare(layer, x.dtype) for layer in layers]
    out, hidden, down = _apply_mlp((layers, activation), x, *_parameters(layers))
    # Checkpointing stops recomputing once the last tensor is saved, so out here this GEMM runs only once.
    down.finish([out.detach()], hidden)
    return out


def _prepare(layer: Projection, dtype: torch.dtype) -> Projection:
    """The layer with its bias in `dtype`, and its small tensors contiguous."""
    if (bias := layer.bias) is not None and not (bias.dtype == dtype and bias.is_contiguous()):
        layer = layer._replace(bias=bias.to(dtype).contiguous())
    if layer.a is not None and not (layer.a.is_contiguous() and layer.b.is_contiguous()):
        layer = layer._replace(a=layer.a.contiguous(), b=layer.b.contiguous())
    return layer


def _parameters(layers: Sequence[Projection]) -> list[Any]:
    """All that may need a gradient: each layer's bias, `a` and `b`."""
    return [tensor for layer in layers for tensor in layer[1:4]]


def _reference_backward(
    ctx: Any, grads: Sequence[Tensor], forward: Callable[..., Any], x: Tensor
) -> tuple[Tensor | None, ...]:
    """For `create_graph` and batched gradients: differentiate `forward(x, layers)`, a recomputation."""
    create_graph, inputs = torch.is_grad_enabled(), [x, *_parameters(ctx.layers)]
    with torch.enable_grad():
        # Views, or a parameter that `x` also depends on would get that part of its gradient twice.
        inputs = [None if tensor is None else tensor.view_as(tensor) for tensor in inputs]
        views = iter(inputs[1:])
        layers = [layer._replace(bias=next(views), a=next(views), b=next(views)) for layer in ctx.layers]
        outs = forward(inputs[0], layers)
    used, needs = [out.requires_grad for out in outs], ctx.needs_input_grad
    outs, grads, inputs = [*compress(outs, used)], [*compress(grads, used)], [*compress(inputs, needs[1:])]
    found = iter(torch.autograd.grad(outs, inputs, grads, create_graph=create_graph))
    return tuple(next(found) if need else None for need in needs)


class LoraLinears(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, layers: Sequence[Projection], x: Tensor, *_: Any) -> tuple[Tensor, ...]:
        group, rows = Group(x, layers), as_rows(x)
        outs, saved = group.start(rows)
        group.finish(outs, rows)
        ctx.layers, ctx.group = layers, group
        ctx.save_for_backward(x, *saved)
        return tuple(outs)

    @staticmethod
    @without_autocast
    def backward(ctx: Any, *grads: Tensor) -> Any:
        (x, *saved), needs = ctx.saved_tensors, ctx.needs_input_grad
        if torch.is_grad_enabled() or are_batched(grads):
            return _reference_backward(ctx, grads, partial(ctx.group.references, saved=saved), x)
        backward = Backward(ctx.group, [as_rows(grad) for grad in grads], saved)
        grad_x = backward.input_gradient().view_as(x) if needs[1] else None
        return None, grad_x, *backward.parameter_gradients(as_rows(x), needs[2:])


class LoraMLP(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, options: tuple[Sequence[Projection], str], x: Tensor, *_: Any
    ) -> tuple[Tensor, Tensor, Group]:
        """The output without the down projection's base product, that product's input, and its group."""
        layers, activation = ctx.layers, ctx.activation = options
        inputs = Group(rows := as_rows(x), layers[:2])
        (gate, up), saved = inputs.start(rows)
        inputs.finish((gate, up), rows)
        hidden = swiglu(gate, up, activation=activation)
        down = Group(hidden.view(*x.shape[:-1], gate.shape[1]), layers[2:])
        (out,), down_saved = down.start(hidden)
        ctx.groups, ctx.num_saved = (inputs, down), len(saved)
        ctx.backend = requested_backend()  # the backward pass runs in autograd's thread
        ctx.save_for_backward(x, gate, up, *saved, *down_saved)
        ctx.mark_non_differentiable(hidden)
        ctx.set_materialize_grads(False)
        return out, hidden, down

    @staticmethod
    @without_autocast
    def backward(ctx: Any, grad: Tensor | None, *_: None) -> Any:
        (x, gate, up, *rest), needs = ctx.saved_tensors, ctx.needs_input_grad
        (inputs, down), saved, down_saved = ctx.groups, rest[: ctx.num_saved], rest[ctx.num_saved :]
        if grad is None:
            return (None,) * len(needs)
        if torch.is_grad_enabled() or are_batched([grad]):

            def forward(x: Tensor, layers: Sequence[Projection]) -> list[Tensor]:
                gate, up = inputs.references(x, layers[:2], saved)
                return down.references(swiglu_reference(gate, up, ctx.activation), layers[2:], down_saved)

            return _reference_backward(ctx, [grad], forward, x)

        backward, down_needs = Backward(down, [as_rows(grad)], down_saved), needs[8:]
        options = down_needs[1], ctx.activation  # only the gradient of `a` needs the activation
        *grads, hidden = call_with_backend(
            ctx.backend, activation_gradients, *backward.input_gradient_factors(), gate, up, *options
        )
        down_grads = backward.parameter_gradients(hidden, down_needs)
        del hidden
        backward = Backward(inputs, grads, saved)
        grad_x = backward.input_gradient().view_as(x) if needs[1] else None
        return None, grad_x, *backward.parameter_gradients(as_rows(x), needs[2:8]), *down_grads


_apply_linears, _apply_mlp = bare_apply(LoraLinears), bare_apply(LoraMLP)
