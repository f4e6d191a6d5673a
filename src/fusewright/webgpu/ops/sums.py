"""`sum` and its gradient."""

from collections.abc import Sequence

from fusewright.runtime.checks import Checks
from fusewright.webgpu.core import Core
from fusewright.webgpu.ops.elementwise import Operand, check_operand, pointwise
from fusewright.webgpu.ops.reduce import sum_to_size
from fusewright.webgpu.tensor import Shape, Tensor

Dims = int | Sequence[int] | None


def sum(self: Core, x: Tensor, dim: Dims = None, keepdim: bool = False) -> Tensor:
    """Return the sum over `dim`, by default of all elements, as `torch.sum` does. It is deterministic."""
    kept_shape, out_shape = _check_sum(self, "sum", x, dim, keepdim)
    return sum_to_size(self, x, kept_shape, copy=True).reshape(out_shape)


def sum_backward(self: Core, grad_out: Operand, x: Tensor, dim: Dims = None, keepdim: bool = False) -> Tensor:
    """Return the gradient of `sum` for `x`."""
    kept_shape, out_shape = _check_sum(self, "sum_backward", x, dim, keepdim)
    check_operand(self, "sum_backward", "grad_out", grad_out, out_shape)
    grad = grad_out.reshape(kept_shape) if isinstance(grad_out, Tensor) else grad_out
    return pointwise(self, "mul", x.shape, grad, 1.0)


def _check_sum(core: Core, op: str, x: Tensor, dim: Dims, keepdim: bool) -> tuple[Shape, Shape]:
    """Returns the result's shape with the summed dimensions kept, and its actual shape."""
    core.check(op, "x", x)
    ndim = max(x.ndim, 1)  # as in PyTorch, a scalar takes 0 and -1
    dims = () if dim is None else dim if isinstance(dim, Sequence) else (dim,)
    for i in dims:
        Checks(op).integer("dim", i, -ndim, ndim - 1)
    summed = {i % ndim for i in dims or range(ndim)}
    if len(summed) < len(dims):
        Checks(op).fail("dim", "name each dimension at most once", list(dims))
    kept_shape = tuple(1 if i in summed else size for i, size in enumerate(x.shape))
    return kept_shape, kept_shape if keepdim else tuple(n for i, n in enumerate(x.shape) if i not in summed)
