import torch
from torch import Tensor

from fusewright.ops.top_k.reference import argsort_top
from fusewright.runtime.layout import upcast

NUM_SEEDS = 2**53  # a row's seed is below this, so that `seed / NUM_SEEDS` is exact in float64


def sorted_weights(
    logits: Tensor, temperature: float, top_k: int, top_p: float, min_p: float
) -> tuple[Tensor, Tensor]:
    """`(weights, ids)` in descending order. The first weight is 1. A filtered token has 0, or is left out."""
    logits = _mask_nan(logits)
    ids = argsort_top(logits, top_k)
    scores = logits.gather(-1, ids)
    row_max = scores[..., :1]
    weights = torch.where(scores == row_max, 1.0, ((scores - row_max) / temperature).exp())
    if 0 < top_k < logits.shape[-1]:
        weights = weights * (scores >= scores[..., top_k - 1 : top_k])
    if top_p < 1:
        cumulative = weights.cumsum(-1)
        mass_above = cumulative - weights
        weights = weights * ((mass_above < top_p * cumulative[..., -1:]) | (mass_above == 0))
    return weights * (weights >= min_p), ids


def sample(
    logits: Tensor, seeds: Tensor | None, temperature: float, top_k: int, top_p: float, min_p: float
) -> Tensor:
    if seeds is None:
        return _mask_nan(logits).argmax(-1)
    weights, ids = sorted_weights(logits, temperature, top_k, top_p, min_p)
    cumulative = weights.cumsum(-1)
    passed = cumulative <= seeds[..., None].to(cumulative.dtype) / NUM_SEEDS * cumulative[..., -1:]
    last_kept = (weights > 0).sum(-1, keepdim=True) - 1
    return ids.gather(-1, passed.sum(-1, keepdim=True).minimum(last_kept)).squeeze(-1)


def _mask_nan(logits: Tensor) -> Tensor:
    return upcast(logits).nan_to_num(-torch.inf, torch.inf, -torch.inf)
