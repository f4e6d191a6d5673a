from typing import Any

import torch
from torch import Tensor

from fusewright.runtime.layout import cast_grads_or_empty, upcast_all, without_autocast


@without_autocast
def stream_mix(*args: Tensor) -> Tensor:
    x, transformed, res, pre, post = upcast_all(*args)
    return (res.T @ x + (pre @ post).T @ transformed).to(args[0].dtype)


@without_autocast
def gradients(grad: Tensor, *rest: Any) -> tuple[Tensor, ...]:
    *args, for_x, for_transformed, for_matrices = rest
    grad, x, transformed, res, pre, post = upcast_all(grad, *args)
    for_res, for_product = (torch.einsum("...ic,...mc->im", given, grad) for given in (x, transformed))
    found = (res @ grad, pre @ post @ grad, for_res, for_product @ post.T, pre.T @ for_product)
    return cast_grads_or_empty(found, args, (for_x, for_transformed, *[for_matrices] * 3))
