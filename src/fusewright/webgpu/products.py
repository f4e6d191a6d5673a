"""Products with weights, and their gradients."""

import math
from typing import Any

import numpy as np

from fusewright.runtime.checks import Checks
from fusewright.runtime.layout import cdiv
from fusewright.webgpu.linear import Linear, Matrices, Projection
from fusewright.webgpu.tensor import Shape, Tensor, strides_of


class Products(Linear):
    def matmul(self, a: Tensor, b: Tensor, *, transpose_a: bool = False, transpose_b: bool = False) -> Tensor:
        """As `torch.matmul`. The flags swap an operand's last two dimensions, at no cost."""
        left, right, shape = self._as_matrices("matmul", a, b, transpose_a, transpose_b)
        return self._product(left, right, transpose_a and a.ndim > 1, transpose_b and b.ndim > 1).reshape(
            shape
        )

    def matmul_backward(
        self, grad_out: Tensor, a: Tensor, b: Tensor, *, transpose_a: bool = False, transpose_b: bool = False
    ) -> tuple[Tensor, Tensor]:
        left, right, shape = self._as_matrices("matmul_backward", a, b, transpose_a, transpose_b)
        self.check("matmul_backward", "grad_out", grad_out, shape)
        ta, tb = bool(transpose_a) and a.ndim > 1, bool(transpose_b) and b.ndim > 1
        if right.ndim == 2 and not ta:  # a linear layer: its weight's gradient is one product over all rows
            left = left.reshape(math.prod(left.shape[:-1]), left.shape[-1])
        grad = grad_out.reshape(
            *np.broadcast_shapes(left.shape[:-2], right.shape[:-2]), left.shape[-2 + ta], right.shape[-1 - tb]
        )
        grad_a = self._product(right, grad, tb, True) if ta else self._product(grad, right, False, not tb)
        grad_b = self._product(grad, left, True, ta) if tb else self._product(left, grad, not ta, False)
        return self._sum_to(grad_a, left.shape).reshape(a.shape), self._sum_to(grad_b, right.shape).reshape(
            b.shape
        )

    def qkv_projection(
        self, x: Tensor, wq: Tensor, wk: Tensor, wv: Tensor, bq: Tensor | None = None,
        bk: Tensor | None = None, bv: Tensor | None = None,
    ) -> tuple[Tensor, Tensor, Tensor]:  # fmt: skip
        parts = zip("qkv", (wq, wk, wv), (bq, bk, bv), strict=True)
        projections = [self._projection("qkv_projection", x, w, b, (f"w{n}", f"b{n}")) for n, w, b in parts]
        q, k, v = self.project(x, projections, op="qkv_projection")
        return q, k, v

    def gate_up_swiglu(self, x: Tensor, w_gate: Tensor, w_up: Tensor) -> Tensor:
        gate = self._projection("gate_up_swiglu", x, w_gate, None, ("w_gate", ""))
        self.check("gate_up_swiglu", "w_up", w_up, w_gate.shape, decomposition=True)
        return self.project(x, [gate, Projection(w_up)], activation="swiglu", op="gate_up_swiglu")[0]

    def linear_gelu(
        self, x: Tensor, weight: Tensor, bias: Tensor | None = None, *, approximate: str = "none"
    ) -> Tensor:
        projection = self._projection("linear_gelu", x, weight, bias, ("weight", "bias"))
        Checks("linear_gelu").choice("approximate", approximate, ("none", "tanh"))
        activation = "gelu" if approximate == "none" else "gelu_tanh"
        return self.project(x, [projection], activation=activation, op="linear_gelu")[0]

    def embedding(self, input: Tensor, weight: Tensor) -> Tensor:
        """The rows of `weight` that the int32 `input` names. An index that is no row gives NaN."""
        self.check("embedding", "input", input, dtypes=("int32",))
        self.check("embedding", "weight", weight, ("rows", "width"), decomposition=True)
        self.look_up(input, weight, out := self.empty((*input.shape, weight.shape[1]), op="embedding"))
        return out

    def embedding_backward(self, grad_out: Tensor, input: Tensor, weight: Tensor) -> Tensor:
        """The gradient of `weight`."""
        self.check("embedding_backward", "input", input, dtypes=("int32",))
        self.check("embedding_backward", "weight", weight, ("rows", "width"))
        self.check("embedding_backward", "grad_out", grad_out, (*input.shape, weight.shape[1]))
        out, (rows, width) = self.zeros(weight.shape), weight.shape
        self.run(
            "embedding_backward",
            input.size * cdiv(width, 256),
            {"ids": input, "grad": grad_out},
            {"out": out},
            {"tokens": input.size, "rows": rows, "width": width},
            flops=2.0 * min(rows, input.size) * input.size * max(width, 256),
            THREADS=64,
            ALIGNED=width % 4 == 0,
        )
        return out

    def conv1d(
        self, x: Tensor, weight: Tensor, bias: Tensor | None = None, *, padding: str = "same"
    ) -> Tensor:
        """Depthwise, on `x[..., channels, length]`, with `weight[channels, taps]` or `[channels, 1, taps]`.

        The length is kept: `padding` is "same", as in PyTorch, or "causal", which pads on the left alone.
        """
        self.check("conv1d", "x", x, least_dims=2)
        channels, length = x.shape[-2:]
        self.check(
            "conv1d",
            "weight",
            weight,
            (channels, 1, "taps") if getattr(weight, "ndim", 0) == 3 else (channels, "taps"),
        )
        if bias is not None:
            self.check("conv1d", "bias", bias, (channels,))
        Checks("conv1d").integer("the number of taps", taps := weight.shape[-1], 1)
        Checks("conv1d").choice("padding", padding, ("same", "causal"))
        out, left = self.empty(x.shape, op="conv1d"), taps - 1 if padding == "causal" else (taps - 1) // 2
        numbers = {"count": x.size, "channels": channels, "length": length, "taps": taps, "left": left}
        reads = {"x": x, "weight": weight, "bias": bias}
        self.run("conv1d", cdiv(x.size, 256), reads, {"out": out}, numbers, flops=20.0 * taps * x.size)
        return out

    def _projection(
        self, op: str, x: Tensor, weight: Tensor, bias: Any, names: tuple[str, str]
    ) -> Projection:
        self.check(op, "x", x, least_dims=1)
        self.check(op, names[0], weight, ("outputs", x.shape[-1]), decomposition=True)
        if bias is not None:
            self.check(op, names[1], bias, weight.shape[:1])
        return Projection(weight, bias)

    def _as_matrices(self, op: str, a: Tensor, b: Tensor, ta: bool, tb: bool) -> tuple[Tensor, Tensor, Shape]:
        """Both with at least two dimensions, and the shape of their product."""
        self.check(op, "a", a, least_dims=1)
        self.check(op, "b", b, least_dims=1, decomposition=op == "matmul")
        *rows, depth = a.shape[-2:][:: -1 if ta else 1]
        other_depth, *columns = b.shape[-2:][:: -1 if tb else 1]
        got = f"{list(a.shape)}{' transposed' * bool(ta)} and {list(b.shape)}{' transposed' * bool(tb)}"
        if depth != other_depth:
            Checks(op).fail("a and b", "have the same inner size", got)
        try:
            batch = np.broadcast_shapes(a.shape[:-2], b.shape[:-2])
        except ValueError:
            Checks(op).fail("a and b", "have leading dimensions that broadcast together", got)
        return (
            a if rows else a.reshape(1, depth),
            b if columns else b.reshape(depth, 1),
            (*batch, *rows, *columns),
        )

    def _product(self, a: Tensor, b: Tensor, ta: bool, tb: bool) -> Tensor:
        ta, tb = bool(ta), bool(tb)
        if b.ndim == 2 and tb and not ta:
            return self.project(a, [Projection(b)], op="matmul")[0]
        batch, m, n = np.broadcast_shapes(a.shape[:-2], b.shape[:-2]), a.shape[-2 + ta], b.shape[-1 - tb]
        out, count = self.empty((*batch, m, n), op="matmul"), math.prod(batch)
        left = self._batched(a, batch, ta)
        if b.ndim == 2 and not ta:  # the batch is just more rows
            count, m = 1, count * m
        for first, part in b.pieces():
            right = self._batched(part, batch, tb)
            if tb:
                self._matmul(left, right, out, (count, m, part.shape[-2], part.shape[-1]), first)
            else:
                start = first * left.stride if ta else first
                self._matmul(
                    left._replace(start=start), right, out, (count, m, n, part.shape[-2]), adds=first > 0
                )
        return out

    def _batched(self, x: Tensor, batch: Shape, transposed: bool) -> Matrices:
        """One matrix serves the whole batch as it is. Any other broadcast is copied out."""
        count, shape = math.prod(x.shape[:-2]), (*batch, *x.shape[-2:])
        if count not in (1, math.prod(batch)):
            x = self.gather(x, shape, strides_of(x.shape, shape))
        return Matrices(x, x.shape[-1], transposed, 0 if count == 1 else math.prod(x.shape[-2:]))
