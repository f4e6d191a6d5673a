from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from fusewright.ops.common.linear import as_matrix
from fusewright.ops.cross_entropy.reference import logit_grads, reduce_losses, row_losses
from fusewright.runtime import gradients
from fusewright.runtime.compat import is_transformed
from fusewright.runtime.layout import upcast, without_autocast

MAX_CHUNK_LOGITS = 2**24


@without_autocast
def linear_cross_entropy(
    x: Tensor, weight: Tensor, bias: Tensor | None, target: Tensor, grad_losses: Tensor | None,
    ignore_index: int, reduction: str, smoothing: float, softcap: float | None, predict: bool,
    needs_grad_x: bool, needs_grad_weight: bool, needs_grad_bias: bool,
) -> tuple[Tensor, ...]:  # fmt: skip
    """When autograd is recording, each chunk is checkpointed, and the gradient accumulators stay empty."""
    options, recording = (ignore_index, smoothing, softcap), gradients.requires_grad(x, weight, bias)
    rows, labels = as_matrix(x), target.reshape(-1)
    # Upcast before chunking, so that the chunks' gradients are summed before rounding.
    weight_fp32, bias_fp32 = upcast(weight), None if bias is None else upcast(bias)
    chunks = _chunks(rows.shape[0], weight.shape[0])
    forward: Any = partial(_chunk_forward, options, predict)
    if recording and len(chunks) > 1 and not is_transformed():
        forward = partial(checkpoint, forward, use_reentrant=False, preserve_rng_state=False)
    outputs = [forward(rows[chunk], labels[chunk], weight_fp32, bias_fp32) for chunk in chunks]
    losses, argmax = zip(*outputs, strict=True)
    loss, divisor = reduce_losses(torch.cat(losses).view(target.shape), target, ignore_index, reduction)
    predictions = torch.cat(argmax).view(target.shape if predict else (0,))

    needs = (needs_grad_x, needs_grad_weight, needs_grad_bias)
    dx, dw, dbias = [
        loss.new_zeros(arg.shape if need and arg is not None and not recording else (0,))
        for arg, need in zip((x, weight, bias), needs, strict=True)
    ]
    for chunk in chunks if any(needs) and not recording else ():
        dz = logit_grads(F.linear(rows[chunk], weight, bias), labels[chunk], *options)
        dz = dz if grad_losses is None else dz * grad_losses.reshape(-1, 1)[chunk]
        if needs_grad_x:
            as_matrix(dx)[chunk] = dz @ weight_fp32
        if needs_grad_weight:
            dw += dz.T @ upcast(rows[chunk])
        if needs_grad_bias:
            dbias += dz.sum(0)
    return loss, predictions, 1 / divisor, dx, dw, dbias


def _chunks(num_tokens: int, vocab_size: int) -> list[slice]:
    if not isinstance(num_tokens, int) or not isinstance(vocab_size, int):  # symbolic: traced only for shapes
        return [slice(None)]
    size = max(MAX_CHUNK_LOGITS // vocab_size, 64)
    return [slice(start, start + size) for start in range(0, max(num_tokens, 1), size)]


@without_autocast
def _chunk_forward(
    options: tuple[Any, ...], predict: bool, x: Tensor, labels: Tensor, weight: Tensor, bias: Tensor | None
) -> tuple[Tensor, Tensor]:
    logits = F.linear(x, weight.to(x.dtype), None if bias is None else bias.to(x.dtype))
    argmax = logits.argmax(-1) if predict else labels.new_empty(0, dtype=torch.int64)
    return row_losses(logits, labels, *options)[0], argmax
