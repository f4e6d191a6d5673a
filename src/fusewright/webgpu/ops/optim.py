"""Optimizer steps and gradient handling, all in place.

A plan freezes its scalar arguments, so those that change from step to step may also be one-element tensors.
"""

import math
from collections.abc import Iterable
from typing import Any

from fusewright.runtime.checks import Checks
from fusewright.runtime.layout import cdiv
from fusewright.webgpu.core import Core
from fusewright.webgpu.ops.data import copy
from fusewright.webgpu.ops.elementwise import Operand, pointwise
from fusewright.webgpu.ops.reduce import sum_all
from fusewright.webgpu.tensor import FLOATS, Tensor

_FLOAT32 = ("float32",)


def sgd_update(
    self: Core, param: Tensor, grad: Tensor, lr: Operand = 1e-3, *, weight_decay: float = 0.0,
    momentum: float = 0.0, momentum_buffer: Tensor | None = None, nesterov: bool = False,
) -> None:  # fmt: skip
    """Take a step of `torch.optim.SGD` in place. `momentum` needs a buffer, which starts as zeros."""
    check = Checks("sgd_update")
    check.number("weight_decay", weight_decay, 0)
    check.number("momentum", momentum, 0)
    if momentum and momentum_buffer is None:
        check.fail("momentum_buffer", "be given with momentum", None)
    state = {"momentum_buffer": momentum_buffer} if momentum else {}
    uniforms = {"weight_decay": float(weight_decay), "momentum": float(momentum)}
    _optimizer_step(self, "sgd_update", param, grad, state, {"lr": lr}, uniforms, NESTEROV=bool(nesterov))


def adamw_update(
    self: Core, param: Tensor, grad: Tensor, exp_avg: Tensor, exp_avg_sq: Tensor, step: Operand,
    lr: Operand = 1e-3, betas: tuple[float, float] = (0.9, 0.999), eps: float = 1e-8,
    weight_decay: float = 1e-2,
) -> None:  # fmt: skip
    """Take a step of `torch.optim.AdamW` in place. The moments start as zeros, and `step` at 1."""
    check = Checks("adamw_update")
    check.number("eps", eps, 0)
    check.number("weight_decay", weight_decay, 0)
    if not isinstance(step, Tensor):
        check.integer("step", step, 1)
    if not isinstance(betas, (tuple, list)) or len(betas) != 2:
        check.fail("betas", "be two numbers", repr(betas), TypeError)
    uniforms = {"eps": float(eps), "weight_decay": float(weight_decay)}
    for i, beta in enumerate(betas, 1):
        check.number("betas", beta, 0, math.nextafter(1, 0))
        uniforms |= {f"one_minus_beta{i}": 1.0 - beta, f"log_beta{i}": math.log(max(beta, 1e-30))}
    state = {"exp_avg": exp_avg, "exp_avg_sq": exp_avg_sq}
    _optimizer_step(self, "adamw_update", param, grad, state, {"lr": lr, "step_count": step}, uniforms)


def grad_norm(self: Core, grads: Tensor | Iterable[Tensor]) -> Tensor:
    """Return the 2-norm of all the gradients together, as a scalar on the device."""
    tensors = _check_grads(self, "grad_norm", grads, FLOATS)
    squared_norms = self.empty((len(tensors),))
    for i, grad in enumerate(tensors):
        copy(self, sum_all(self, grad, square=True), squared_norms, i)
    return pointwise(self, "sqrt", (), sum_all(self, squared_norms))


def clip_grad_norm(
    self: Core, grads: Tensor | Iterable[Tensor], max_norm: float, *, zero_nonfinite: bool = False
) -> Tensor:
    """Scale the gradients in place to a joint 2-norm of at most `max_norm`, and return their old norm.

    But a NaN is not spread: all stay as they are. With `zero_nonfinite`, a non-finite norm clears them.
    """
    if max_norm != math.inf:
        Checks("clip_grad_norm").number("max_norm", max_norm, 0)
    tensors = _check_grads(self, "clip_grad_norm", grads, _FLOAT32)
    norm = grad_norm(self, tensors)
    factor = pointwise(self, "clip_factor", (), norm, max_norm)
    for grad in _distinct(tensors):
        if zero_nonfinite:
            pointwise(self, "mul_or_zero", grad.shape, grad, factor, norm, out=grad)
        else:
            pointwise(self, "mul", grad.shape, grad, factor, out=grad)
    return norm


def grad_accumulate(self: Core, total: Tensor, grad: Tensor, scale: Operand = 1.0) -> None:
    """Add `scale * grad` to `total`, in place."""
    self.check("grad_accumulate", "total", total, dtypes=_FLOAT32)
    self.check("grad_accumulate", "grad", grad, total.shape)
    scale = _check_scalar(self, "grad_accumulate", "scale", scale)
    pointwise(self, "addcmul", total.shape, total, grad, scale, out=total)


def grad_scale(self: Core, grads: Tensor | Iterable[Tensor], scale: Operand) -> None:
    """Multiply each gradient by `scale`, in place. A scale of 0 clears even infinities and NaNs."""
    tensors = _check_grads(self, "grad_scale", grads, _FLOAT32)
    scale = _check_scalar(self, "grad_scale", "scale", scale)
    for grad in _distinct(tensors):
        pointwise(self, "mul", grad.shape, 0.0 if scale == 0 else grad, scale, out=grad)


def _distinct(tensors: list[Tensor]) -> Iterable[Tensor]:
    return {tensor.storage: tensor for tensor in tensors}.values()


def _check_grads(core: Core, op: str, grads: Any, dtypes: tuple[str, ...]) -> list[Tensor]:
    tensors = list(grads) if isinstance(grads, Iterable) else [grads]
    for grad in tensors:
        core.check(op, "grads", grad, dtypes=dtypes)
    return tensors


def _check_scalar(core: Core, op: str, name: str, value: Any, low: float = -3e38) -> Operand:
    """Returns a float, or a tensor with no dimensions."""
    if not isinstance(value, Tensor):
        Checks(op).number(name, value, low)
        return float(value)
    core.check(op, name, value)
    if value.size != 1:
        Checks(op).fail(name, "be a number or have one element", list(value.shape))
    return value.reshape()


def _optimizer_step(
    core: Core, op: str, param: Tensor, grad: Tensor, state: dict[str, Any], scalars: dict[str, Operand],
    uniforms: dict[str, float], **constants: Any,
) -> None:  # fmt: skip
    """Run the shader `op`. Each of the `scalars` is bound if it is a tensor, and otherwise a uniform."""
    core.check(op, "param", param, dtypes=_FLOAT32)
    core.check(op, "grad", grad, param.shape)
    for name, tensor in state.items():
        core.check(op, name, tensor, param.shape, dtypes=_FLOAT32)
    scalars = {name: _check_scalar(core, op, name, value, 0) for name, value in scalars.items()}
    reads = {name: value for name, value in scalars.items() if isinstance(value, Tensor)}
    writes = {"param": param, **state}
    tensors = writes | reads
    if len({id(tensor.storage) for tensor in tensors.values()}) < len(tensors):
        Checks(op).fail(", ".join(tensors), "each have memory of their own", "one tensor twice")
    uniforms |= {name: value for name, value in scalars.items() if not isinstance(value, Tensor)}
    uniforms["count"] = param.size
    core.run(op, cdiv(param.size, 4 * 256), {"grad": grad, **reads}, writes, uniforms, **constants)
