import torch
from torch import Tensor

from fusewright.runtime.op import can_read_values


def top_k(x: Tensor, k: int) -> tuple[Tensor, Tensor]:
    indices = ranked(x, k)[..., :k].contiguous()
    return x.gather(-1, indices), indices


def ranked(x: Tensor, k: int) -> Tensor:
    """Indices from the largest entry down: at least `k`, with all that tie with the last of those."""
    if not (0 < 4 * k <= x.shape[-1] and x.numel() and can_read_values(x)):
        return _sorted(x)
    # A CPU takes 60 times as long to sort a vocabulary. But torch.topk leaves the order of ties open.
    values, indices = x.topk(k + 1)
    if (values[..., :-1] > values[..., 1:]).all():
        return indices
    if not (values[..., -2] > values[..., -1]).all():
        below = (x < values[..., -1:]).sum(-1).min()
        indices = x.topk(x.shape[-1] - int(below), sorted=False).indices
    indices = indices.sort().values
    return indices.gather(-1, _sorted(x.gather(-1, indices)))


def _sorted(x: Tensor) -> Tensor:
    # On a GPU, sorting would tell NaNs apart by their sign.
    return x.masked_fill(x.isnan(), torch.nan).sort(dim=-1, descending=True, stable=True).indices
