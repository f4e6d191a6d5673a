import torch
from torch import Tensor

from fusewright.runtime.op import can_read_values


def top_k(x: Tensor, k: int) -> tuple[Tensor, Tensor]:
    indices = argsort_top(x, k)[..., :k].contiguous()
    return x.gather(-1, indices), indices


def argsort_top(x: Tensor, k: int) -> Tensor:
    """A prefix of the stable descending argsort: at least `k` indices, and every tie with the k-th."""
    if not (0 < 4 * k <= x.shape[-1] and x.numel() and can_read_values(x)):
        return _argsort(x)
    # On a CPU torch.topk is 60 times faster than sorting a vocabulary, but its order of ties is unspecified.
    values, indices = x.topk(k + 1)
    if (values[..., :-1] > values[..., 1:]).all():
        return indices
    if not (values[..., -2] > values[..., -1]).all():
        num_below = (x < values[..., -1:]).sum(-1).min()
        indices = x.topk(x.shape[-1] - int(num_below), sorted=False).indices
    indices = indices.sort().values
    return indices.gather(-1, _argsort(x.gather(-1, indices)))


def _argsort(x: Tensor) -> Tensor:
    # On a GPU, the sort would order NaNs by their sign bit.
    return x.masked_fill(x.isnan(), torch.nan).sort(dim=-1, descending=True, stable=True).indices
