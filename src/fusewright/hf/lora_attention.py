"""One autograd node for an attention module with LoRA: QKV, QK norm, RoPE, attention and the output.

It launches the same kernels as the separate ops. But a short step is bound by the host, and as separate ops
they take four nodes, with eight views between them.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fusewright.hf.lora import parameters, prepare, reference_backward, save_parts, saved_parts
from fusewright.hf.lora_gemms import Backward, Group, Projection, as_rows
from fusewright.ops.attention import attention_with_lse
from fusewright.ops.attention import gradients as attention_gradients
from fusewright.ops.qk_norm_rope import gradients as qk_norm_rope_gradients
from fusewright.ops.qk_norm_rope import qk_norm_rope
from fusewright.ops.rms_norm import upcast_if_mixed
from fusewright.ops.rope import gradients as rope_gradients
from fusewright.ops.rope import prepare_args, rope
from fusewright.runtime.backend import call_with_backend, requested_backend
from fusewright.runtime.compat import bare_apply
from fusewright.runtime.gradients import are_batched
from fusewright.runtime.layout import without_autocast


class Options(NamedTuple):
    head_dim: int
    scale: float
    window: int | None
    eps: float  # of the QK norm


class Positions(NamedTuple):
    cos: Tensor
    sin: Tensor
    mask: Tensor | None  # these two as `fusewright.attention` takes them
    cu_seqlens: Tensor | None


def lora_attention(
    x: Tensor, layers: Sequence[Projection], norms: Sequence[Tensor], positions: Positions, options: Options
) -> Tensor:
    """Causal self-attention. `layers` are q, k, v and o, and `norms` the QK norm's two weights, or empty."""
    x, layers = prepare(x, layers)
    norms = [upcast_if_mixed(weight, x) for weight in norms]
    return _apply((layers, positions, options), x, *parameters(layers), *norms)


class LoraAttention(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, call: tuple[Sequence[Projection], Positions, Options], x: Tensor, *trained: Any
    ) -> Tensor:
        ctx.layers, (cos, sin, *masks), ctx.options = call
        ctx.backend = requested_backend()  # the backward pass runs in autograd's thread
        rows, norms = as_rows(x), trained[12:]
        inputs = Group(rows.shape, rows, ctx.layers[:3])
        (q, k, v), input_saved = inputs.forward(rows)
        q, k, v = _split_heads((q, k, v), x, ctx.options)
        q, k, cos, sin = prepare_args(q, k, cos, sin)
        norm_saved = (q, k, *norms) if norms else ()
        q, k = _rotate(q, k, norms, cos, sin, ctx.options)
        attended, lse = attention_with_lse(q, k, v, *masks, *_attention_options(ctx))
        merged = _merge_heads(attended)
        output = Group((*x.shape[:2], merged.shape[1]), merged, ctx.layers[3:])
        (out,), output_saved = output.forward(merged)
        ctx.groups, attention_saved = (inputs, output), (attended, lse, q, k, v, *masks)
        save_parts(ctx, (x, merged, cos, sin), input_saved, norm_saved, attention_saved, output_saved)
        return out

    @staticmethod
    @without_autocast
    def backward(ctx: Any, grad: Tensor) -> Any:
        saved = saved_parts(ctx)  # which may recompute a checkpoint, on the user's backend
        if torch.is_grad_enabled() or are_batched([grad]):
            return call_with_backend("reference", _differentiate_reference, ctx, grad, saved)
        return call_with_backend(ctx.backend, _backward, ctx, grad, saved)


def _backward(ctx: Any, grad: Tensor, saved: Sequence[Any]) -> Any:
    (x, merged, cos, sin), input_saved, norm_saved, (attended, lse, *qkv_and_masks), output_saved = saved
    (inputs, output), needs = ctx.groups, ctx.needs_input_grad
    backward = Backward(output, [as_rows(grad)], output_saved)
    (grad,) = _split_heads([backward.input_gradient()], x, ctx.options)
    output_grads = backward.parameter_gradients(merged, needs[11:14])
    dq, dk, dv, _ = attention_gradients(grad, attended, lse, False, *qkv_and_masks, *_attention_options(ctx))
    del grad
    if norm_saved:
        dq, dk, *norm_grads = qk_norm_rope_gradients(dq, dk, *norm_saved, cos, sin, ctx.options.eps)
    else:
        dq, dk, *norm_grads = rope_gradients(dq, dk, cos, sin)
    backward = Backward(inputs, [_merge_heads(dq), _merge_heads(dk), _merge_heads(dv)], input_saved)
    grad_x = backward.input_gradient().view_as(x)
    return None, grad_x, *backward.parameter_gradients(as_rows(x), needs[2:11]), *output_grads, *norm_grads


def _differentiate_reference(ctx: Any, grad: Tensor, saved: Sequence[Any]) -> Any:
    (x, _, cos, sin), input_saved, norm_saved, attention_saved, output_saved = saved
    (inputs, output), masks = ctx.groups, attention_saved[-2:]

    def forward(x: Tensor, layers: Sequence[Projection], *norms: Tensor) -> list[Tensor]:
        q, k, v = _split_heads(inputs.references(x, layers[:3], input_saved), x, ctx.options)
        q, k = _rotate(q, k, norms, cos, sin, ctx.options)
        attended = attention_with_lse(q, k, v, *masks, *_attention_options(ctx))[0]
        return output.references(attended.transpose(1, 2).flatten(2), layers[3:], output_saved)

    return reference_backward(ctx, [grad], forward, x, *norm_saved[2:])


def _rotate(
    q: Tensor, k: Tensor, norms: Sequence[Tensor], cos: Tensor, sin: Tensor, options: Options
) -> tuple[Tensor, Tensor]:
    return qk_norm_rope(q, k, norms[0], norms[1], cos, sin, options.eps) if norms else rope(q, k, cos, sin)


def _attention_options(ctx: Any) -> tuple[Any, ...]:
    """The op's arguments from `seed` on: causal, with neither a soft cap nor dropout."""
    return None, True, ctx.options.window, ctx.options.scale, None, 0.0, ctx.backend


def _split_heads(parts: Sequence[Tensor], x: Tensor, options: Options) -> list[Tensor]:
    """`[..., H × D]` to `[B, H, T, D]`, with the `B` and `T` of `x`."""
    (batch, seqlen, _), head_dim = x.shape, options.head_dim
    return [part.view(batch, seqlen, part.shape[-1] // head_dim, head_dim).transpose(1, 2) for part in parts]


def _merge_heads(part: Tensor) -> Tensor:
    """`[B, H, T, D]` to a contiguous `[B × T, H × D]`. The kernels' layout is such that it copies nothing."""
    batch, num_heads, seqlen, head_dim = part.shape
    return part.transpose(1, 2).contiguous().view(batch * seqlen, num_heads * head_dim)


_apply = bare_apply(LoraAttention)
