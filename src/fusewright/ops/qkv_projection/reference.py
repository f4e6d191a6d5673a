import torch.nn.functional as F
from torch import Tensor


def qkv_projection(
    x: Tensor, wq: Tensor, wk: Tensor, wv: Tensor, bq: Tensor | None, bk: Tensor | None, bv: Tensor | None
) -> tuple[Tensor, Tensor, Tensor]:
    return F.linear(x, wq, bq), F.linear(x, wk, bk), F.linear(x, wv, bv)
