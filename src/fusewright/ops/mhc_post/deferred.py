"""A lazy gradient of `mhc_post`'s streams, which `mhc_pre`'s backward kernel computes.

That kernel writes the streams' whole gradient anyway. Passing it the two operands of `comb @ grad_out`,
instead of the result, saves one write of all the streams and the memory for it.
"""

from typing import Any

from torch import Tensor

from fusewright.ops.mhc_post.reference import mix
from fusewright.runtime import compat
from fusewright.runtime.gradients import passthrough_op


class DeferredMix(Tensor):
    """A lazy `comb @ grad_out`. Any other use, such as gradient accumulation, materialises it."""

    comb: Tensor
    grad_out: Tensor
    materialized: Tensor | None

    def __new__(cls, comb: Tensor, grad_out: Tensor) -> "DeferredMix":
        assert compat.make_wrapper_subclass is not None
        self = compat.make_wrapper_subclass(cls, grad_out.shape, dtype=grad_out.dtype, device=grad_out.device)
        self.comb, self.grad_out, self.materialized = comb, grad_out, None
        return self

    def materialize(self) -> Tensor:
        if self.materialized is None:
            self.materialized = mix(self.comb.detach(), self.grad_out.detach())
        return self.materialized

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        assert compat.tree_map_only is not None
        args, kwargs = compat.tree_map_only(cls, cls.materialize, (args, kwargs or {}))
        return function(*args, **kwargs)

    __torch_dispatch__ = __torch_function__  # type: ignore[assignment]  # for autograd's accumulation


def can_defer(x: Tensor, grad: Tensor) -> bool:
    """Whether the gradient of `x` goes to `mhc_pre`'s fused backward pass, and no hook can observe it."""
    if compat.make_wrapper_subclass is None or compat.tree_map_only is None:
        return False
    return type(grad) is Tensor and passthrough_op(x) == "mhc_pre" and not compat.may_observe_grad(x)


def unpack_deferred(grad: Tensor | None) -> tuple[Tensor | None, Tensor | None]:
    """Return `(grad_out, comb)` if `grad` is still deferred, and otherwise `(grad, None)`."""
    if not isinstance(grad, DeferredMix):
        return grad, None
    return (grad.grad_out, grad.comb) if grad.materialized is None else (grad.materialized, None)
