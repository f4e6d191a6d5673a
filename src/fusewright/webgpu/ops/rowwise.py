"""RMS norm and softmax, which reduce over the last dimension with one workgroup per row."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from fusewright.runtime.checks import Checks
from fusewright.runtime.layout import cdiv, clamp, next_power_of_2
from fusewright.webgpu.core import Core, Tensors
from fusewright.webgpu.ops.elementwise import add, mul
from fusewright.webgpu.ops.reduce import sum_to_size
from fusewright.webgpu.tensor import Tensor

MAX_REGISTER_WIDTH = 8192  # the widest row that stays in registers between passes


class Norm(NamedTuple):
    """An RMS norm that scales by `weight + offset`."""

    weight: Tensor | None
    eps: float
    offset: float = 0.0


def rms_norm(self: Core, x: Tensor, weight: Tensor | None = None, eps: float = 1e-6) -> Tensor:
    """Return `x / sqrt(mean(x²) + eps) * weight` over the last dimension."""
    _check_norm(self, "rms_norm", x, weight, eps)
    return apply_norm(self, x, Norm(weight, eps))


def apply_norm(core: Core, x: Tensor, norm: Norm) -> Tensor:
    out = core.empty(x.shape, op="rms_norm")
    uniforms = {"eps": float(norm.eps), "weight_offset": float(norm.offset)}
    run_per_row(core, "rms_norm", x, {"weight": norm.weight}, {"out": out}, uniforms)
    return out


def add_rms_norm(
    self: Core, x: Tensor, residual: Tensor, weight: Tensor | None = None, eps: float = 1e-6
) -> tuple[Tensor, Tensor]:
    """Return `(rms_norm(x + residual), x + residual)`."""
    _check_norm(self, "add_rms_norm", x, weight, eps, residual=residual)
    out, residual_out = (self.empty(x.shape, op="add_rms_norm") for _ in range(2))
    reads, writes = {"residual": residual, "weight": weight}, {"out": out, "residual_out": residual_out}
    run_per_row(self, "rms_norm", x, reads, writes, {"eps": float(eps), "weight_offset": 0.0})
    return out, residual_out


def rms_norm_backward(
    self: Core, grad_out: Tensor, x: Tensor, weight: Tensor | None = None, eps: float = 1e-6
) -> tuple[Tensor, Tensor | None]:
    """Return the gradients of `rms_norm` for `x` and `weight`."""
    _check_norm(self, "rms_norm_backward", x, weight, eps, grad_out=grad_out)
    return _norm_backward(self, grad_out, None, x, weight, eps)


def add_rms_norm_backward(
    self: Core, grad_out: Any, x: Tensor, residual: Tensor, weight: Tensor | None = None, eps: float = 1e-6
) -> tuple[Tensor, Tensor, Tensor | None]:
    """Return the gradients of `add_rms_norm` for `x`, `residual` and `weight`.

    `grad_out` is a pair, one for each result. It may be the first alone.
    """
    op = "add_rms_norm_backward"
    grad, grad_residual = (grad_out, None) if isinstance(grad_out, Tensor) else check_grad_pair(op, grad_out)
    like_x = {"residual": residual, "grad_out": grad}
    if grad_residual is not None:
        like_x["grad_out[1]"] = grad_residual
    _check_norm(self, op, x, weight, eps, **like_x)
    grad_x, grad_weight = _norm_backward(self, grad, grad_residual, add(self, x, residual), weight, eps)
    return grad_x, mul(self, grad_x, 1.0), grad_weight


def softmax(self: Core, x: Tensor) -> Tensor:
    """Return the softmax over the last dimension."""
    self.check("softmax", "x", x, least_dims=1)
    out = self.empty(x.shape, op="softmax")
    run_per_row(self, "softmax", x, {}, {"out": out}, {})
    return out


def softmax_backward(self: Core, grad_out: Tensor, x: Tensor, *, out: Tensor | None = None) -> Tensor:
    """Return the gradient of `softmax` for `x`. Without `out`, the forward result, it recomputes that."""
    self.check("softmax_backward", "x", x, least_dims=1)
    self.check("softmax_backward", "grad_out", grad_out, x.shape)
    out = softmax(self, x) if out is None else out
    self.check("softmax_backward", "out", out, x.shape)
    grad_x = self.empty(x.shape)
    run_per_row(self, "softmax_backward", out, {"grad": grad_out}, {"out": grad_x}, {})
    return grad_x


def run_per_row(
    core: Core, shader: str, x: Tensor, reads: Tensors, writes: Tensors, uniforms: Mapping[str, float],
    **constants: Any,
) -> None:  # fmt: skip
    """Run a shader with one workgroup for each row of `x`."""
    width = x.shape[-1]
    threads = clamp(next_power_of_2(cdiv(width, 16)), 32, 256)
    core.run(
        shader,
        x.size and x.size // width,
        {"x": x, **reads},
        writes,
        {"width": width, **uniforms},
        THREADS=threads,
        ALIGNED=width % 4 == 0,
        VECS_PER_THREAD=next_power_of_2(cdiv(width, 4 * threads)) if width <= MAX_REGISTER_WIDTH else 0,
        **constants,
    )


def check_grad_pair(op: str, grad_out: Any) -> Any:
    """Check the `grad_out` of an op with two results, and return it."""
    if not isinstance(grad_out, (tuple, list)) or len(grad_out) != 2:
        Checks(op).fail("grad_out", "be a pair, one for each result", type(grad_out).__name__, TypeError)
    return grad_out


def _check_norm(core: Core, op: str, x: Tensor, weight: Tensor | None, eps: float, **like_x: Tensor) -> None:
    core.check(op, "x", x, least_dims=1)
    for name, tensor in like_x.items():
        core.check(op, name, tensor, x.shape)
    if weight is not None:
        core.check(op, "weight", weight, x.shape[-1:])
    Checks(op).number("eps", eps, 0)


def _norm_backward(
    core: Core, grad: Tensor, grad_residual: Tensor | None, x: Tensor, weight: Tensor | None, eps: float
) -> tuple[Tensor, Tensor | None]:
    grad_x = core.empty(x.shape)
    grad_weight_rows = None if weight is None else core.empty(x.shape)
    reads = {"grad": grad, "grad_residual": grad_residual, "weight": weight}
    writes = {"out": grad_x, "grad_weight_rows": grad_weight_rows}
    run_per_row(core, "rms_norm_backward", x, reads, writes, {"eps": float(eps)})
    return grad_x, None if grad_weight_rows is None else sum_to_size(core, grad_weight_rows, x.shape[-1:])
