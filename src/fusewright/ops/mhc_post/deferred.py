"""The streams' gradient from `mhc_post`, left for `mhc_pre`'s backward pass to work out.

That pass writes the streams' whole gradient anyway. Handing it the two factors of this share, in place
of their product, saves a write of all the streams and the memory to hold it.
"""

from typing import Any

from torch import Tensor

from fusewright.ops.mhc_post.reference import mix
from fusewright.runtime import compat
from fusewright.runtime.gradients import passthrough_op


class DeferredMix(Tensor):
    """Stands for `comb @ upstream`. Should anything else use it, such as a sum, it becomes that product."""

    comb: Tensor
    upstream: Tensor
    product: Tensor | None

    def __new__(cls, comb: Tensor, upstream: Tensor) -> "DeferredMix":
        assert compat.make_wrapper_subclass is not None
        self = compat.make_wrapper_subclass(cls, upstream.shape, dtype=upstream.dtype, device=upstream.device)
        self.comb, self.upstream, self.product = comb, upstream, None
        return self

    def worked_out(self) -> Tensor:
        if self.product is None:
            self.product = mix(self.comb.detach(), self.upstream.detach())
        return self.product

    @classmethod
    def __torch_function__(cls, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        assert compat.tree_map_only is not None
        args, kwargs = compat.tree_map_only(cls, cls.worked_out, (args, kwargs or {}))
        return function(*args, **kwargs)

    __torch_dispatch__ = __torch_function__  # type: ignore[assignment]  # for autograd's own sums


def can_defer(x: Tensor, grad: Tensor) -> bool:
    """Whether the gradient of `x` is bound for `mhc_pre`'s fused backward pass, and for no hook."""
    if compat.make_wrapper_subclass is None or compat.tree_map_only is None:
        return False
    return type(grad) is Tensor and passthrough_op(x) == "mhc_pre" and not compat.may_observe_grad(x)


def factors(grad: Tensor | None) -> tuple[Tensor | None, Tensor | None]:
    """`grad` as a tensor, and a matrix for each token to multiply it by, if there is one."""
    if not isinstance(grad, DeferredMix):
        return grad, None
    return (grad.upstream, grad.comb) if grad.product is None else (grad.product, None)
