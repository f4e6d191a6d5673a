"""`Derivatives`, and the ways to get them for code that the kernels do not cover."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from fusewright.runtime import compat
from fusewright.runtime.checks import Checks
from fusewright.runtime.layout import without_autocast

OutputTransform = Callable[[Tensor, Tensor], Tensor]


@dataclass(frozen=True)
class Derivatives:
    """A network's output at some points, and its derivatives with respect to their coordinates."""

    u: Tensor  # [..., out]
    du: Tensor  # [..., out, in]
    d2u: Tensor  # [..., out, in]: ∂²u/∂xᵢ²
    hessian: Tensor | None = None  # [..., out, in, in], if requested

    @property
    def laplacian(self) -> Tensor:
        """The sum of the second derivatives over the inputs, `[..., out]`."""
        return self.d2u.sum(-1)


def with_hessian(u: Tensor, du: Tensor, hessian: Tensor) -> Derivatives:
    return Derivatives(u, du, hessian.diagonal(dim1=-2, dim2=-1), hessian)


def checked_output(source: str, u: Tensor, x: Tensor) -> Tensor:
    """`u`, which the user's function `source` returned for the points `x`."""
    checks, name, leading = Checks("FourierMLP"), f"the result of {source}", x.shape[:-1]
    checks.dense(name, u)
    if u.shape[: len(leading)] != leading:
        checks.fail(name, f"start with the points' dimensions, {list(leading)}", list(u.shape))
    return u


@without_autocast
def chain_rule(x: Tensor, inner: Derivatives, transform: OutputTransform) -> Derivatives:
    """The derivatives of `transform(x, u)` from those of u, by forward-mode AD of the transform alone."""
    if not torch.compiler.is_compiling() and torch.is_inference_mode_enabled():
        with torch.inference_mode(False), torch.no_grad():  # or PyTorch 2.11 gives zeros for nested tangents
            return chain_rule(x, inner, transform)
    x, axes = x.contiguous(), range(x.shape[-1])  # a dual tensor can't be an expanded one
    units = [unit.expand_as(x) for unit in torch.eye(len(axes), dtype=x.dtype, device=x.device)]
    slopes = inner.du.unbind(-1)

    def along(i: int, j: int, curvature: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        def first_order(x: Tensor, u: Tensor, slope: Tensor) -> tuple[Tensor, ...]:
            return torch.func.jvp(transform, (x, u), (units[i], slope))

        (value, di), (_, dij) = torch.func.jvp(
            first_order, (x, inner.u, slopes[i]), (units[j], slopes[j], curvature)
        )[:2]
        return value, di, dij

    values, du, d2u = zip(*[along(i, i, inner.d2u[..., i]) for i in axes], strict=True)
    if inner.hessian is None:
        return Derivatives(values[0], torch.stack(du, -1), torch.stack(d2u, -1))
    upper = {
        (i, j): along(i, j, inner.hessian[..., i, j])[2] if i < j else d2u[i] for i in axes for j in axes[i:]
    }
    hessian = torch.stack([upper[min(i, j), max(i, j)] for i in axes for j in axes], -1)
    return with_hessian(values[0], torch.stack(du, -1), hessian.unflatten(-1, (len(axes), len(axes))))


@compat.disable_dynamo  # compiled code has no second derivatives
def nested_autograd(function: Callable[[Tensor], Tensor], x: Tensor, hessian: bool) -> Derivatives:
    """The derivatives of any function that treats each point by itself. It is called once."""
    records_grad = torch.is_grad_enabled()
    keeps_autocast = x.itemsize == 2 and torch.is_autocast_enabled(x.device.type)
    with (
        torch.inference_mode(False),
        torch.enable_grad(),
        torch.autocast(x.device.type, enabled=keeps_autocast),
    ):
        points = x.clone().requires_grad_()
        u = checked_output("forward", function(points.clone()), x)  # which may change its input in place
        du = _jacobian(u, points)
        results = u, du, _jacobian(du, points)
    full = with_hessian(*[result if records_grad else result.detach() for result in results])
    return full if hessian else Derivatives(full.u, full.du, full.d2u)


def _jacobian(y: Tensor, x: Tensor) -> Tensor:
    """`[*y.shape, in]`, where `y` starts with the leading dimensions of `x[..., in]`."""
    if not y.requires_grad:
        return y.new_zeros(*y.shape, x.shape[-1])
    columns = y.reshape(*x.shape[:-1], y.shape[x.ndim - 1 :].numel()).unbind(-1)
    rows = [torch.autograd.grad(c.sum(), x, create_graph=True, materialize_grads=True)[0] for c in columns]
    return torch.stack(rows, -2).view(*y.shape, x.shape[-1])
