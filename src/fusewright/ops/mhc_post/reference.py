from torch import Tensor

from fusewright.runtime.layout import cast_grads_or_empty, upcast_all, without_autocast


@without_autocast
def mhc_post(x: Tensor, y: Tensor, post: Tensor, comb: Tensor) -> Tensor:
    dtype = x.dtype
    x, y, post, comb = upcast_all(x, y, post, comb)
    return (comb.mT @ x + post[..., None] * y[..., None, :]).to(dtype)


@without_autocast
def gradients(
    grad: Tensor, x: Tensor, y: Tensor, post: Tensor, comb: Tensor, needs_grad_x: bool
) -> tuple[Tensor, ...]:
    inputs = x, y, post, comb
    grad, x, y, post, comb = upcast_all(grad, *inputs)
    grads = (comb @ grad, (post[..., None] * grad).sum(-2), (y[..., None, :] * grad).sum(-1), x @ grad.mT)
    return cast_grads_or_empty(grads, inputs, (needs_grad_x, True, True, True))


@without_autocast
def mix(comb: Tensor, streams: Tensor) -> Tensor:
    streams_upcast, comb = upcast_all(streams, comb)
    return (comb @ streams_upcast).to(streams.dtype)
