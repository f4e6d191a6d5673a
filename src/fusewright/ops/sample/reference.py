import torch
from torch import Tensor

from fusewright.ops.top_k.reference import ranked
from fusewright.runtime.layout import upcast

SEEDS = 2**53  # a row's seed is below this, so that `seed / SEEDS` is exact in float64


def ranked_weights(
    logits: Tensor, temperature: float, top_k: int, top_p: float, min_p: float
) -> tuple[Tensor, Tensor]:
    """`(weights, ids)` from the likeliest token down. The first weighs 1, and a filtered one 0, if listed."""
    ids = ranked(cleaned := _cleaned(logits), top_k)
    scores = cleaned.gather(-1, ids)
    top = scores[..., :1]
    weights = torch.where(scores == top, 1.0, ((scores - top) / temperature).exp())
    if 0 < top_k < logits.shape[-1]:
        weights = weights * (scores >= scores[..., top_k - 1 : top_k])
    if top_p < 1:
        running = weights.cumsum(-1)
        ahead = running - weights
        weights = weights * ((ahead < top_p * running[..., -1:]) | (ahead == 0))
    return weights * (weights >= min_p), ids


def sample(
    logits: Tensor, seeds: Tensor | None, temperature: float, top_k: int, top_p: float, min_p: float
) -> Tensor:
    if seeds is None:
        return _cleaned(logits).argmax(-1)
    weights, ids = ranked_weights(logits, temperature, top_k, top_p, min_p)
    running = weights.cumsum(-1)
    passed = running <= seeds[..., None].to(running.dtype) / SEEDS * running[..., -1:]
    last_kept = (weights > 0).sum(-1, keepdim=True) - 1
    return ids.gather(-1, passed.sum(-1, keepdim=True).minimum(last_kept)).squeeze(-1)


def _cleaned(logits: Tensor) -> Tensor:
    return upcast(logits).nan_to_num(-torch.inf, torch.inf, -torch.inf)
