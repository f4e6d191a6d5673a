import torch
from torch import Tensor


def top_k(x: Tensor, k: int) -> tuple[Tensor, Tensor]:
    # torch.topk leaves the order of ties open. On a GPU, sorting also tells NaNs apart by their sign.
    order = x.masked_fill(x.isnan(), torch.nan).sort(dim=-1, descending=True, stable=True).indices
    indices = order[..., :k].contiguous()
    return x.gather(-1, indices), indices
