"""Fused LoRA: one autograd node for the layers that share an input, and one for a whole gated MLP."""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import accumulate, chain, compress, pairwise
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
    x, layers = prepare(x, layers)
    return _apply_linears(layers, x, *parameters(layers))


def lora_mlp(x: Tensor, layers: Sequence[Projection], activation: str) -> Tensor:
    """The gated MLP of the gate, up and down `layers`. Its activation is recomputed, and not saved."""
    x, layers = prepare(x, layers)
    out, hidden, down = _apply_mlp((layers, activation), x, *parameters(layers))
    # Checkpointing stops recomputing once the last tensor is saved, so out here this GEMM runs only once.
    down.finish([out.detach()], hidden)
    return out


def prepare(x: Tensor, layers: Sequence[Projection]) -> tuple[Tensor, list[Projection]]:
    """`x` as autocast would cast it, and the layers with biases of its dtype and contiguous small tensors."""
    (x,), layers = autocast_like_linear(x), list(layers)
    for i, (_, bias, a, b, _, _) in enumerate(layers):
        if bias is not None and not (bias.dtype == x.dtype and bias.is_contiguous()):
            layers[i] = layers[i]._replace(bias=bias.to(x.dtype).contiguous())
        if a is not None and not (a.is_contiguous() and b.is_contiguous()):
            layers[i] = layers[i]._replace(a=a.contiguous(), b=b.contiguous())
    return x, layers


def parameters(layers: Sequence[Projection]) -> list[Any]:
    """All that may need a gradient: each layer's bias, `a` and `b`."""
    return [tensor for layer in layers for tensor in layer[1:4]]


def reference_backward(
    ctx: Any, grads: Sequence[Tensor], forward: Callable[..., Any], x: Tensor, *others: Tensor
) -> tuple[Tensor | None, ...]:
    """For `create_graph` and batched gradients: differentiate `forward(x, layers, *others)`.

    It recomputes the outputs of a node whose inputs were its options, `x`, the `parameters` and `others`.
    """
    create_graph, inputs = torch.is_grad_enabled(), [x, *parameters(ctx.layers), *others]
    with torch.enable_grad():
        # Views, or a parameter that `x` also depends on would get that part of its gradient twice.
        inputs = [None if tensor is None else tensor.view_as(tensor) for tensor in inputs]
        views = iter(inputs[1:])
        layers = [layer._replace(bias=next(views), a=next(views), b=next(views)) for layer in ctx.layers]
        outs = forward(inputs[0], layers, *views)
    used, needs = [out.requires_grad for out in outs], ctx.needs_input_grad
    outs, grads, inputs = [*compress(outs, used)], [*compress(grads, used)], [*compress(inputs, needs[1:])]
    found = iter(torch.autograd.grad(outs, inputs, grads, create_graph=create_graph))
    return tuple(next(found) if need else None for need in needs)


def save_parts(ctx: Any, *parts: Sequence[Tensor | None]) -> None:
    """`save_for_backward` for several sequences, which `saved_parts` returns."""
    ctx.part_ends = [0, *accumulate(map(len, parts))]
    ctx.save_for_backward(*chain(*parts))


def saved_parts(ctx: Any) -> list[Sequence[Any]]:
    saved = ctx.saved_tensors
    return [saved[start:end] for start, end in pairwise(ctx.part_ends)]


class LoraLinears(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, layers: Sequence[Projection], x: Tensor, *_: Any) -> tuple[Tensor, ...]:
        ctx.layers, ctx.group = layers, Group(x.shape, x, layers)
        outs, saved = ctx.group.forward(as_rows(x))
        ctx.save_for_backward(x, *saved)
        return tuple(outs)

    @staticmethod
    @without_autocast
    def backward(ctx: Any, *grads: Tensor) -> Any:
        (x, *saved), needs = ctx.saved_tensors, ctx.needs_input_grad
        if torch.is_grad_enabled() or are_batched(grads):
            return reference_backward(ctx, grads, partial(ctx.group.references, saved=saved), x)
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
        rows = as_rows(x)
        inputs = Group(rows.shape, rows, layers[:2])
        (gate, up), saved = inputs.forward(rows)
        hidden = swiglu(gate, up, activation=activation)
        down = Group((*x.shape[:-1], gate.shape[1]), hidden, layers[2:])
        (out,), down_saved = down.start(hidden)
        ctx.groups = inputs, down
        ctx.backend = requested_backend()  # the backward pass runs in autograd's thread
        save_parts(ctx, (x, gate, up), saved, down_saved)
        ctx.mark_non_differentiable(hidden)
        ctx.set_materialize_grads(False)
        return out, hidden, down

    @staticmethod
    @without_autocast
    def backward(ctx: Any, grad: Tensor | None, *_: None) -> Any:
        (x, gate, up), saved, down_saved = saved_parts(ctx)
        (inputs, down), needs = ctx.groups, ctx.needs_input_grad
        if grad is None:
            return (None,) * len(needs)
        if torch.is_grad_enabled() or are_batched([grad]):

            def forward(x: Tensor, layers: Sequence[Projection]) -> list[Tensor]:
                gate, up = inputs.references(x, layers[:2], saved)
                return down.references(swiglu_reference(gate, up, ctx.activation), layers[2:], down_saved)

            return reference_backward(ctx, [grad], forward, x)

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
