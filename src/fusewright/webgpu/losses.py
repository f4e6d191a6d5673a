"""Losses. In a backward pass, `grad_out` may be a number: 1.0 for the loss itself."""

from typing import Any

from fusewright.ops.cross_entropy.checks import REDUCTIONS, check_options
from fusewright.runtime.checks import Checks
from fusewright.runtime.layout import cdiv
from fusewright.webgpu.elementwise import Operand
from fusewright.webgpu.rows import Rows
from fusewright.webgpu.tensor import Shape, Tensor


class Losses(Rows):
    def mse_loss(self, input: Tensor, target: Tensor, *, reduction: str = "mean") -> Tensor:
        shape = self._alike("mse_loss", None, input=input, target=target)
        Checks("mse_loss").choice("reduction", reduction, REDUCTIONS)
        squares = self._map("squared_difference", shape, input, target)
        return squares if reduction == "none" else self._total(squares, factor=_share(input, reduction))

    def mse_loss_backward(
        self, grad_out: Operand, input: Tensor, target: Tensor, *, reduction: str = "mean"
    ) -> tuple[Tensor, Tensor]:
        shape = self._alike("mse_loss_backward", None, input=input, target=target)
        self._check_upstream("mse_loss_backward", grad_out, shape, reduction)
        factor = self.mul(grad_out, 2 * _share(input, reduction))
        grad = self._map("scaled_difference", shape, input, target, factor)
        return grad, self.mul(grad, -1.0)

    def cross_entropy(
        self, logits: Tensor, target: Tensor, *, ignore_index: int = -100, reduction: str = "mean",
        label_smoothing: float = 0.0, softcap: float | None = None,
    ) -> Tensor:  # fmt: skip
        """As `fusewright.cross_entropy`, with int32 labels. One that is no class gives NaN."""
        numbers = self._loss_numbers(
            "cross_entropy", logits, target, ignore_index, reduction, label_smoothing, softcap
        )
        losses = self.empty(target.shape)
        self._per_row(
            "cross_entropy",
            logits,
            {"labels": target},
            {"losses": losses},
            {"CAPPED": softcap is not None},
            **numbers,
        )
        if reduction == "none":
            return losses
        total = self._total(losses)
        return (
            total
            if reduction == "sum"
            else self._map("per_count", (), total, self._counted(target, ignore_index))
        )

    def cross_entropy_backward(
        self, grad_out: Operand, logits: Tensor, target: Tensor, *, ignore_index: int = -100,
        reduction: str = "mean", label_smoothing: float = 0.0, softcap: float | None = None,
    ) -> Tensor:  # fmt: skip
        """The gradient of the logits."""
        op = "cross_entropy_backward"
        numbers = self._loss_numbers(op, logits, target, ignore_index, reduction, label_smoothing, softcap)
        self._check_upstream(op, grad_out, target.shape, reduction)
        divisor = self._counted(target, ignore_index) if reduction == "mean" else 1.0
        reads = {"labels": target, "grad": self._map("per_count", target.shape, grad_out, divisor)}
        out = self.empty(logits.shape, op=op)
        self._per_row(
            "cross_entropy", logits, reads, {"out": out}, {"CAPPED": softcap is not None}, **numbers
        )
        return out

    def _loss_numbers(self, op: str, logits: Tensor, target: Tensor, *options: Any) -> dict[str, Any]:
        self.check(op, "logits", logits, least_dims=1)
        self.check(op, "target", target, logits.shape[:-1], dtypes=("int32",))
        Checks(op).integer("the number of classes", logits.shape[-1], 1)
        check_options(Checks(op), *options)
        ignored, _, smoothing, softcap = options
        Checks(op).integer("ignore_index", ignored, -(2**31), 2**31 - 1)
        return {"ignored": int(ignored), "smoothing": float(smoothing), "softcap": float(softcap or 1)}

    def _check_upstream(self, op: str, grad: Operand, shape: Shape, reduction: str) -> None:
        Checks(op).choice("reduction", reduction, REDUCTIONS)
        if isinstance(grad, Tensor):
            self.check(op, "grad_out", grad, shape if reduction == "none" else ())
        else:
            Checks(op).number("grad_out", grad, -3e38)

    def _counted(self, target: Tensor, ignored: int) -> Tensor:
        flags, numbers = self.empty(target.shape), {"count": target.size, "ignored": int(ignored)}
        self.run("counted", cdiv(target.size, 256), {"labels": target}, {"out": flags}, numbers)
        return self._total(flags)


def _share(x: Tensor, reduction: str) -> float:
    return 1 / max(x.size, 1) if reduction == "mean" else 1.0
