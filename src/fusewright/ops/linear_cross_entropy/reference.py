from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from fusewright.ops.common.linear import as_matrix
from fusewright.ops.cross_entropy.reference import reduced, row_losses, slopes
from fusewright.runtime import gradients
from fusewright.runtime.compat import is_transformed
from fusewright.runtime.layout import upcast, without_autocast

LOGITS = 2**24  # in one chunk


@without_autocast
def linear_cross_entropy(
    x: Tensor, weight: Tensor, bias: Tensor | None, target: Tensor, upstream: Tensor | None, *rest: Any
) -> tuple[Tensor, ...]:
    """When autograd is recording, it gets each chunk to compute again, and the sums are left empty."""
    ignore_index, reduction, smoothing, softcap, predict, *needs = rest
    options, recorded = (ignore_index, smoothing, softcap), gradients.requires_grad(x, weight, bias)
    rows, labels = as_matrix(x), target.reshape(-1)
    head = upcast(weight), None if bias is None else upcast(bias)  # so that their gradients add up widely
    chunks = _chunks(rows.shape[0], weight.shape[0])
    score: Any = partial(_score, options, predict)
    if recorded and len(chunks) > 1 and not is_transformed():
        score = partial(checkpoint, score, use_reentrant=False, preserve_rng_state=False)
    losses, best = zip(*[score(rows[chunk], labels[chunk], *head) for chunk in chunks], strict=True)
    loss, divisor = reduced(torch.cat(losses).view(target.shape), target, ignore_index, reduction)
    predictions = torch.cat(best).view(target.shape if predict else (0,))

    sums = [
        loss.new_zeros(arg.shape if need and arg is not None and not recorded else (0,))
        for arg, need in zip((x, weight, bias), needs, strict=True)
    ]
    for chunk in chunks if any(needs) and not recorded else ():
        found = slopes(F.linear(rows[chunk], weight, bias), labels[chunk], *options)
        found = found if upstream is None else found * upstream.reshape(-1, 1)[chunk]
        if needs[0]:
            as_matrix(sums[0])[chunk] = found @ head[0]
        if needs[1]:
            sums[1] += found.T @ upcast(rows[chunk])
        if needs[2]:
            sums[2] += found.sum(0)
    return loss, predictions, 1 / divisor, *sums


def _chunks(rows: int, classes: int) -> list[slice]:
    if not isinstance(rows, int) or not isinstance(classes, int):  # traced for its shapes alone
        return [slice(None)]
    size = max(LOGITS // classes, 64)
    return [slice(start, start + size) for start in range(0, max(rows, 1), size)]


@without_autocast
def _score(
    options: tuple[Any, ...], predict: bool, x: Tensor, labels: Tensor, weight: Tensor, bias: Tensor | None
) -> tuple[Tensor, Tensor]:
    logits = F.linear(x, weight.to(x.dtype), None if bias is None else bias.to(x.dtype))
    best = logits.argmax(-1) if predict else labels.new_empty(0, dtype=torch.int64)
    return row_losses(logits, labels, *options)[0], best
