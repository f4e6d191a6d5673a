"""Optimizer steps and gradient handling, all in place.

A plan keeps its numbers, so those that change from step to step may also be one-element tensors.
"""

import math
from collections.abc import Iterable
from typing import Any

from fusewright.runtime.checks import Checks
from fusewright.runtime.layout import cdiv
from fusewright.webgpu.elementwise import Elementwise, Operand
from fusewright.webgpu.tensor import FLOATS, Tensor

_FLOAT32 = ("float32",)


class Updates(Elementwise):
    def sgd_update(
        self, param: Tensor, grad: Tensor, lr: Operand = 1e-3, *, weight_decay: float = 0.0,
        momentum: float = 0.0, momentum_buffer: Tensor | None = None, nesterov: bool = False,
    ) -> None:  # fmt: skip
        """One step of `torch.optim.SGD`. With `momentum` it needs a buffer, which starts as zeros."""
        check = Checks("sgd_update")
        check.number("weight_decay", weight_decay, 0)
        check.number("momentum", momentum, 0)
        if momentum and momentum_buffer is None:
            check.fail("momentum_buffer", "be given with momentum", None)
        state = {"momentum_buffer": momentum_buffer} if momentum else {}
        numbers = {"decay": float(weight_decay), "momentum": float(momentum)}
        self._step("sgd_update", param, grad, state, {"lr": lr}, numbers, NESTEROV=bool(nesterov))

    def adamw_update(
        self, param: Tensor, grad: Tensor, exp_avg: Tensor, exp_avg_sq: Tensor, step: Operand,
        lr: Operand = 1e-3, betas: tuple[float, float] = (0.9, 0.999), eps: float = 1e-8,
        weight_decay: float = 1e-2,
    ) -> None:  # fmt: skip
        """One step of `torch.optim.AdamW`. The moments start as zeros, and `step` at 1."""
        check = Checks("adamw_update")
        check.number("eps", eps, 0)
        check.number("weight_decay", weight_decay, 0)
        if not isinstance(step, Tensor):
            check.integer("step", step, 1)
        if not isinstance(betas, (tuple, list)) or len(betas) != 2:
            check.fail("betas", "be two numbers", repr(betas), TypeError)
        numbers = {"eps": float(eps), "decay": float(weight_decay)}
        for i, beta in enumerate(betas, 1):
            check.number("betas", beta, 0, math.nextafter(1, 0))
            numbers |= {f"rate{i}": 1.0 - beta, f"log{i}": math.log(max(beta, 1e-30))}
        state = {"exp_avg": exp_avg, "exp_avg_sq": exp_avg_sq}
        self._step("adamw_update", param, grad, state, {"lr": lr, "step_count": step}, numbers)

    def grad_norm(self, grads: Tensor | Iterable[Tensor]) -> Tensor:
        """The 2-norm of all of them together, as a scalar on the device."""
        tensors = self._each("grad_norm", grads, FLOATS)
        squares = self.empty((len(tensors),))
        for i, grad in enumerate(tensors):
            self.copy(self._total(grad, term="square"), squares, i)
        return self._map("sqrt", (), self._total(squares))

    def clip_grad_norm(self, grads: Tensor | Iterable[Tensor], max_norm: float) -> Tensor:
        """As `torch.nn.utils.clip_grad_norm_`: scales them down to `max_norm`, and returns the old norm."""
        if max_norm != math.inf:
            Checks("clip_grad_norm").number("max_norm", max_norm, 0)
        norm = self.grad_norm(tensors := self._each("clip_grad_norm", grads, _FLOAT32))
        self.grad_scale(tensors, self._map("clip_factor", (), norm, max_norm))
        return norm

    def grad_accumulate(self, total: Tensor, grad: Tensor, scale: Operand = 1.0) -> None:
        """`total += scale * grad`"""
        self.check("grad_accumulate", "total", total, dtypes=_FLOAT32)
        self.check("grad_accumulate", "grad", grad, total.shape)
        self._map(
            "add_product",
            total.shape,
            total,
            grad,
            self._scalar("grad_accumulate", "scale", scale),
            out=total,
        )

    def grad_scale(self, grads: Tensor | Iterable[Tensor], scale: Operand) -> None:
        """`grad *= scale` for each. A scale of 0 clears even infinities and NaNs."""
        tensors = self._each("grad_scale", grads, _FLOAT32)
        factor = self._scalar("grad_scale", "scale", scale)
        for grad in {id(grad.storage): grad for grad in tensors}.values():
            self._map("mul", grad.shape, 0.0 if factor == 0 else grad, factor, out=grad)

    def _each(self, op: str, grads: Any, dtypes: tuple[str, ...]) -> list[Tensor]:
        tensors = list(grads) if isinstance(grads, Iterable) else [grads]
        for grad in tensors:
            self.check(op, "grads", grad, dtypes=dtypes)
        return tensors

    def _scalar(self, op: str, name: str, value: Any, low: float = -3e38) -> Operand:
        if not isinstance(value, Tensor):
            Checks(op).number(name, value, low)
            return float(value)
        self.check(op, name, value)
        if value.size != 1:
            Checks(op).fail(name, "be a number or have one element", list(value.shape))
        return value.reshape()

    def _step(
        self, op: str, param: Tensor, grad: Tensor, state: dict[str, Any], changing: dict[str, Operand],
        numbers: dict[str, float], **constants: Any,
    ) -> None:  # fmt: skip
        self.check(op, "param", param, dtypes=_FLOAT32)
        self.check(op, "grad", grad, param.shape)
        for name, tensor in state.items():
            self.check(op, name, tensor, param.shape, dtypes=_FLOAT32)
        changing = {name: self._scalar(op, name, value, 0) for name, value in changing.items()}
        reads = {name: value for name, value in changing.items() if isinstance(value, Tensor)}
        writes = {"param": param, **state}
        if len({id(tensor.storage) for tensor in (*writes.values(), *reads.values())}) < len(writes) + len(
            reads
        ):
            Checks(op).fail(", ".join([*writes, *reads]), "each have memory of their own", "one tensor twice")
        numbers |= {name: value for name, value in changing.items() if not isinstance(value, Tensor)}
        numbers["count"] = param.size
        self.run(op, cdiv(param.size, 4 * 256), {"grad": grad, **reads}, writes, numbers, **constants)
