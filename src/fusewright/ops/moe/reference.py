from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from fusewright.runtime.layout import upcast, without_autocast

SIGMOID_EPS = 1e-6  # added to a sum of sigmoids before dividing by it


class Routing(NamedTuple):
    top_k: int
    scoring: str = "softmax"  # or "sigmoid"
    normalize: bool = True  # the chosen experts' scores are divided by their sum
    scale: float = 1.0  # of the weights
    logit_scale: float = 1.0


def route(
    logits: Tensor,
    routing: Routing,
    selection_bias: Tensor | None = None,
    expert_scales: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """Each row's experts and their weights, both `[rows, top_k]`. In a tie the lower index wins.

    `selection_bias` is added to the scores only to choose. `expert_scales` multiply the final weights.
    """
    logits = upcast(logits) * routing.logit_scale
    scores = logits.softmax(-1) if routing.scoring == "softmax" else logits.sigmoid()
    merits = logits if selection_bias is None else scores + selection_bias
    ids = merits.argsort(dim=-1, descending=True, stable=True)[:, : routing.top_k]
    weights = scores.gather(-1, ids)
    if routing.normalize:
        weights = weights / (weights.sum(-1, keepdim=True) + SIGMOID_EPS * (routing.scoring == "sigmoid"))
    return ids, weights * (routing.scale if expert_scales is None else routing.scale * expert_scales[ids])


def mix(x: Tensor, ids: Tensor, weights: Tensor, expert: Callable[[int, Tensor], Tensor]) -> Tensor:
    """The weighted sum of `expert(id, rows of x)`, in the dtype of `weights`. No expert runs twice."""
    out = torch.zeros_like(x, dtype=weights.dtype)
    for index in ids.unique().tolist():
        rows, slots = torch.where(ids == index)
        out.index_add_(0, rows, expert(index, x[rows]) * weights[rows, slots, None])
    return out


@without_autocast
def moe(
    x: Tensor, w_router: Tensor, w_gate: Tensor, w_up: Tensor, w_down: Tensor, top_k: int, normalize: bool
) -> Tensor:
    def expert(index: int, rows: Tensor) -> Tensor:
        return F.linear(F.silu(F.linear(rows, w_gate[index])) * F.linear(rows, w_up[index]), w_down[index])

    if x.is_meta:  # which has no values to route by
        return torch.empty_like(x)
    rows = x.reshape(-1, x.shape[-1])
    ids, weights = route(F.linear(upcast(rows), upcast(w_router)), Routing(top_k, normalize=normalize))
    return mix(rows, ids, weights, expert).to(x.dtype).view(x.shape)
