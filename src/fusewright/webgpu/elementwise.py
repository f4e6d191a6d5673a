"""Elementwise ops. They broadcast as PyTorch's do, and either operand of a sum or product may be a number."""

import numbers
from typing import Any

import numpy as np

from fusewright.runtime.checks import Checks
from fusewright.runtime.layout import cdiv
from fusewright.webgpu.sums import Sums
from fusewright.webgpu.tensor import Shape, Tensor, merged, strides_of

Operand = Tensor | float
Gradients = tuple[Tensor | None, Tensor | None]  # None for an operand that is a number


class Elementwise(Sums):
    def add(self, a: Operand, b: Operand, *, out: Tensor | None = None) -> Tensor:
        return self._map("add", self._broadcast("add", out, a=a, b=b), a, b, out=out)

    def sub(self, a: Operand, b: Operand, *, out: Tensor | None = None) -> Tensor:
        return self._map("sub", self._broadcast("sub", out, a=a, b=b), a, b, out=out)

    def mul(self, a: Operand, b: Operand, *, out: Tensor | None = None) -> Tensor:
        return self._map("mul", self._broadcast("mul", out, a=a, b=b), a, b, out=out)

    def relu(self, x: Tensor, *, out: Tensor | None = None) -> Tensor:
        return self._map("relu", self._alike("relu", out, x=x), x, out=out)

    def silu(self, x: Tensor, *, out: Tensor | None = None) -> Tensor:
        return self._map("silu", self._alike("silu", out, x=x), x, out=out)

    def swiglu(self, gate: Tensor, up: Tensor, *, out: Tensor | None = None) -> Tensor:
        """`silu(gate) * up`"""
        return self._map("swiglu", self._alike("swiglu", out, gate=gate, up=up), gate, up, out=out)

    def add_backward(self, grad_out: Tensor, a: Operand, b: Operand) -> Gradients:
        return self._scaled_for("add_backward", grad_out, a, b, (1.0, 1.0))

    def sub_backward(self, grad_out: Tensor, a: Operand, b: Operand) -> Gradients:
        return self._scaled_for("sub_backward", grad_out, a, b, (1.0, -1.0))

    def mul_backward(self, grad_out: Tensor, a: Operand, b: Operand) -> Gradients:
        return self._scaled_for("mul_backward", grad_out, a, b, (b, a))

    def relu_backward(self, grad_out: Tensor, x: Tensor) -> Tensor:
        return self._map(
            "relu_backward", self._alike("relu_backward", None, x=x, grad_out=grad_out), x, grad_out
        )

    def silu_backward(self, grad_out: Tensor, x: Tensor) -> Tensor:
        shape = self._alike("silu_backward", None, x=x, grad_out=grad_out)
        return self._map("silu_backward", shape, x, grad_out, 1.0)

    def swiglu_backward(self, grad_out: Tensor, gate: Tensor, up: Tensor) -> tuple[Tensor, Tensor]:
        shape = self._alike("swiglu_backward", None, gate=gate, up=up, grad_out=grad_out)
        return self._map("silu_backward", shape, gate, grad_out, up), self._map(
            "swiglu", shape, gate, grad_out
        )

    def _scaled_for(
        self, op: str, grad: Tensor, a: Operand, b: Operand, factors: tuple[Operand, Operand]
    ) -> Gradients:
        """Each gets memory of its own, since gradients are updated in place."""
        self.check(op, "grad_out", grad, shape := self._broadcast(op, None, a=a, b=b))
        first, second = (
            self._sum_to(self._map("mul", shape, grad, factor), x.shape) if isinstance(x, Tensor) else None
            for x, factor in zip((a, b), factors, strict=True)
        )
        return first, second

    def _alike(self, op: str, out: Tensor | None, **tensors: Tensor) -> Shape:
        shape = None
        for name, tensor in tensors.items():
            self.check(op, name, tensor, shape)
            shape = tensor.shape
        return self._broadcast(op, out, **tensors)

    def _broadcast(self, op: str, out: Tensor | None, **operands: Any) -> Shape:
        shapes = []
        for name, x in operands.items():
            if not isinstance(x, numbers.Real):
                self.check(op, name, x)
                shapes.append(x.shape)
        try:
            shape = shapes[0] if len(set(shapes)) == 1 else np.broadcast_shapes(*shapes)
        except ValueError:
            Checks(op).fail(
                " and ".join(operands), "broadcast together", " and ".join(str(list(s)) for s in shapes)
            )
        if out is not None:
            self.check(op, "out", out, shape, dtypes=("float32",))
        return shape

    def _map(self, formula: str, shape: Shape, *operands: Operand, out: Tensor | None = None) -> Tensor:
        """The formulas are in the shader, over operands named a, b and c."""
        out = self.empty(shape, op=formula) if out is None else out
        named = dict(zip("abc", operands, strict=False))
        tensors = {name: x for name, x in named.items() if isinstance(x, Tensor)}
        values = {name: float(x) for name, x in named.items() if not isinstance(x, Tensor)} | {
            "count": out.size
        }
        spread = tuple(name for name, x in tensors.items() if x.size != out.size)
        dims = merged(shape, *[strides_of(tensors[name].shape, shape) for name in spread]) if spread else []
        for i, (size, *strides) in enumerate(dims):
            values |= {f"size{i}": size} | {
                f"{name}{i}": step for name, step in zip(spread, strides, strict=True)
            }
        constants = {"FORMULA": formula, "OPERANDS": "".join(named), "SPREAD": spread, "DIMS": len(dims)}
        self.run("elementwise", cdiv(out.size, 4 * 256), tensors, {"out": out}, values, **constants)  # type: ignore[arg-type]
        return out
