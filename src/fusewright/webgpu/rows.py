"""Ops over the last dimension."""

import math
from typing import Any

from fusewright.runtime.checks import Checks
from fusewright.runtime.layout import cdiv, clamp, next_power_of_2
from fusewright.webgpu.core import Tensors
from fusewright.webgpu.elementwise import Elementwise
from fusewright.webgpu.tensor import Tensor

MAX_RANKED = 2**24  # shaders count entries in float32
HELD = 8192  # the widest row that stays in registers
CHUNK = 32  # entries that share a peak in `survey`


def survey(engine: Elementwise, x: Tensor, reads: Tensors | None, **constants: Any) -> Tensor:
    """The peak of each chunk of each row. A sampler gives the `reads` by which it first penalises `x`."""
    width = x.shape[-1]
    peaks = engine.empty((x.size // width, cdiv(width, CHUNK)), "int32")
    reads, writes = ({"x": x}, {}) if reads is None else (reads, {"x": x})
    numbers = {"width": width, "chunks": peaks.size}
    engine.run(
        "survey", cdiv(peaks.size, 64), reads, {**writes, "peaks": peaks}, numbers, THREADS=64, **constants
    )
    return peaks


class Rows(Elementwise):
    def rms_norm(self, x: Tensor, weight: Tensor | None = None, eps: float = 1e-6) -> Tensor:
        self._check_norm("rms_norm", x, weight, eps)
        out = self.empty(x.shape, op="rms_norm")
        self._per_row("rms_norm", x, {"weight": weight}, {"out": out}, eps=float(eps))
        return out

    def add_rms_norm(
        self, x: Tensor, residual: Tensor, weight: Tensor | None = None, eps: float = 1e-6
    ) -> tuple[Tensor, Tensor]:
        """`(rms_norm(x + residual), x + residual)`"""
        self._check_norm("add_rms_norm", x, weight, eps, residual=residual)
        out, total = (self.empty(x.shape, op="add_rms_norm") for _ in range(2))
        self._per_row(
            "rms_norm",
            x,
            {"residual": residual, "weight": weight},
            {"out": out, "total": total},
            eps=float(eps),
        )
        return out, total

    def rms_norm_backward(
        self, grad_out: Tensor, x: Tensor, weight: Tensor | None = None, eps: float = 1e-6
    ) -> tuple[Tensor, Tensor | None]:
        self._check_norm("rms_norm_backward", x, weight, eps, grad_out=grad_out)
        return self._norm_gradients(grad_out, None, x, weight, eps)

    def add_rms_norm_backward(
        self, grad_out: Any, x: Tensor, residual: Tensor, weight: Tensor | None = None, eps: float = 1e-6
    ) -> tuple[Tensor, Tensor, Tensor | None]:
        """`grad_out` is a pair, one for each result. It may be the first alone."""
        grad, carried = self._pair(
            "add_rms_norm_backward", (grad_out, None) if isinstance(grad_out, Tensor) else grad_out
        )
        others = {"residual": residual, "grad_out": grad} | (
            {} if carried is None else {"grad_out[1]": carried}
        )
        self._check_norm("add_rms_norm_backward", x, weight, eps, **others)
        grad_x, grad_weight = self._norm_gradients(grad, carried, self.add(x, residual), weight, eps)
        return grad_x, self.mul(grad_x, 1.0), grad_weight

    def softmax(self, x: Tensor) -> Tensor:
        self.check("softmax", "x", x, least_dims=1)
        self._per_row("softmax", x, {}, {"out": (out := self.empty(x.shape, op="softmax"))})
        return out

    def softmax_backward(self, grad_out: Tensor, x: Tensor, *, out: Tensor | None = None) -> Tensor:
        """`out` is the forward result, which is otherwise worked out again."""
        self.check("softmax_backward", "x", x, least_dims=1)
        self.check("softmax_backward", "grad_out", grad_out, x.shape)
        self.check("softmax_backward", "out", out := self.softmax(x) if out is None else out, x.shape)
        self._per_row("softmax_backward", out, {"grad": grad_out}, {"out": (grad_x := self.empty(x.shape))})
        return grad_x

    def rope(self, q: Tensor, k: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
        """As `fusewright.rope`. Make `cos` and `sin` on the host: a shader's drift at large angles."""
        self._check_rope("rope", q, k, cos, sin)
        return self._rotate(q, cos, sin, False), self._rotate(k, cos, sin, False)

    def rope_backward(
        self, grad_out: Any, q: Tensor, k: Tensor, cos: Tensor, sin: Tensor
    ) -> tuple[Tensor, Tensor]:
        """`grad_out` is a pair, one for each result."""
        self._check_rope("rope_backward", q, k, cos, sin)
        grad_q, grad_k = self._pair("rope_backward", grad_out)
        self.check("rope_backward", "grad_out[0]", grad_q, q.shape)
        self.check("rope_backward", "grad_out[1]", grad_k, k.shape)
        return self._rotate(grad_q, cos, sin, True), self._rotate(grad_k, cos, sin, True)

    def top_k(self, x: Tensor, k: int) -> tuple[Tensor, Tensor]:
        """As `fusewright.top_k`, with int32 indices. Its time grows with k²."""
        self.check("top_k", "x", x, least_dims=1)
        (*leading, width), check = x.shape, Checks("top_k")
        check.integer("the last dimension of x", width, 0, MAX_RANKED)
        check.integer("k", k, 0, width)
        shape, rows, numbers = (*leading, int(k)), math.prod(leading), {"width": width, "k": int(k)}
        values, indices, chosen = (
            self.empty(shape, dtype, "top_k") for dtype in ("float32", "int32", "int32")
        )
        if values.size:
            common = {"SAMPLING": False, "ALIGNED": width % 4 == 0}
            peaks = survey(self, x, None, **common)
            self.run(
                "top_k",
                rows,
                {"x": x, "peaks": peaks},
                {"chosen": chosen},
                numbers,
                flops=200.0 * x.size,
                **common,
            )
            results = {"values": values, "indices": indices}
            numbers["count"], flops = values.size, 50.0 * k * values.size
            self.run(
                "rank",
                cdiv(values.size, 256),
                {"x": x, "chosen": chosen},
                results,
                numbers,
                flops=flops,
                **common,
            )
        return values, indices

    def _per_row(
        self, shader: str, x: Tensor, reads: Tensors, writes: Tensors,
        constants: dict[str, Any] | None = None, **numbers: float,
    ) -> None:  # fmt: skip
        """One workgroup for each row of `x`."""
        width = x.shape[-1]
        threads = clamp(next_power_of_2(cdiv(width, 16)), 32, 256)
        pieces = next_power_of_2(cdiv(width, 4 * threads)) if width <= HELD else 0
        settings = {"ALIGNED": width % 4 == 0, "THREADS": threads, "PIECES": pieces, **(constants or {})}
        self.run(
            shader,
            x.size and x.size // width,
            {"x": x, **reads},
            writes,
            {"width": width, **numbers},
            **settings,
        )

    def _check_norm(self, op: str, x: Tensor, weight: Tensor | None, eps: float, **alike: Tensor) -> None:
        self.check(op, "x", x, least_dims=1)
        for name, tensor in alike.items():
            self.check(op, name, tensor, x.shape)
        if weight is not None:
            self.check(op, "weight", weight, x.shape[-1:])
        Checks(op).number("eps", eps, 0)

    def _norm_gradients(
        self, grad: Tensor, carried: Tensor | None, x: Tensor, weight: Tensor | None, eps: float
    ) -> tuple[Tensor, Tensor | None]:
        grad_x, terms = self.empty(x.shape), None if weight is None else self.empty(x.shape)
        reads = {"grad": grad, "carried": carried, "weight": weight}
        self._per_row("rms_norm_backward", x, reads, {"out": grad_x, "terms": terms}, eps=float(eps))
        return grad_x, None if terms is None else self._sum_to(terms, x.shape[-1:])

    def _check_rope(self, op: str, q: Tensor, k: Tensor, cos: Tensor, sin: Tensor) -> None:
        self.check(op, "q", q, ("batch", "heads", "tokens", "channels"))
        batch, _, tokens, channels = q.shape
        self.check(op, "k", k, (batch, "heads", tokens, channels))
        self.check(op, "cos", cos, ("batch or 1", tokens, "rotated"))
        self.check(op, "sin", sin, cos.shape)
        if cos.shape[0] not in (1, batch):
            Checks(op).fail("cos", f"have a batch of 1 or {batch}", cos.shape[0])
        if cos.shape[2] % 2 or cos.shape[2] > channels:
            Checks(op).fail("cos", f"have an even number of channels, at most {channels}", cos.shape[2])

    def _rotate(self, x: Tensor, cos: Tensor, sin: Tensor, transposed: bool) -> Tensor:
        out, (_, heads, tokens, channels) = self.empty(x.shape, op="rope"), x.shape
        numbers = {"count": x.size, "heads": heads, "tokens": tokens, "channels": channels}
        numbers |= {"rotated": cos.shape[2], "batches": cos.shape[0]}
        reads = {"x": x, "cosines": cos, "sines": sin}
        self.run("rope", cdiv(x.size, 256), reads, {"out": out}, numbers, TRANSPOSED=transposed)
        return out

    @staticmethod
    def _pair(op: str, grads: Any) -> Any:
        if not isinstance(grads, (tuple, list)) or len(grads) != 2:
            Checks(op).fail("grad_out", "be a pair, one for each result", type(grads).__name__, TypeError)
        return grads
