from typing import Any

from torch import Tensor

from fusewright.runtime.layout import cast_grads_or_empty, upcast_all, without_autocast


@without_autocast
def mhc_post(*args: Tensor) -> Tensor:
    x, y, post, comb = upcast_all(*args)
    return (comb.mT @ x + post[..., None] * y[..., None, :]).to(args[0].dtype)


@without_autocast
def gradients(grad: Tensor, *rest: Any) -> tuple[Tensor, ...]:
    *args, for_x = rest
    grad, x, y, post, comb = upcast_all(grad, *args)
    found = (comb @ grad, (post[..., None] * grad).sum(-2), (y[..., None, :] * grad).sum(-1), x @ grad.mT)
    return cast_grads_or_empty(found, args, (for_x, True, True, True))


@without_autocast
def mix(comb: Tensor, streams: Tensor) -> Tensor:
    wide, comb = upcast_all(streams, comb)
    return (comb @ wide).to(streams.dtype)
