"""Sines and cosines of projected points, without the loss of phase that plain float32 has."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_compiling

from fusewright.ops.fourier_features import reference
from fusewright.runtime import gradients
from fusewright.runtime.checks import Checks
from fusewright.runtime.compat import is_transformed
from fusewright.runtime.op import Op

MAX_SCALE = 1e30

_checks = Checks("fourier_features")


def fourier_features(
    x: Tensor, b: Tensor, scale: float = 2 * math.pi, *, out: Tensor | None = None
) -> Tensor:
    """Return `cat(sin(scale·x @ b), cos(scale·x @ b))` for `x[..., d]` and `b[d, frequencies]`.

    Float32 results are within 2e-6 of the truth for phases up to 1e4 rad. Autocast does not lower them,
    and `b` may be float32 beside a 16-bit `x`. It can be differentiated any number of times, except
    with `out`, which takes the result in place.
    """
    if is_compiling():
        if out is None:
            return _op(x, b, scale, None)
        _check(x, b, scale, out)
        return out.copy_(_op(x, b, scale, None))
    if out is not None:
        return _into(out, x, b, scale)
    if is_transformed():
        _check(x, b, scale, None)
        return reference.rotated(_Values.apply(x.detach(), b.detach(), scale), x, b, scale)
    return _op(x, b, scale, None)


def _into(out: Tensor, x: Tensor, b: Tensor, scale: float) -> Tensor:
    if gradients.requires_grad(x, b, out):
        _checks.fail("out", "be None when a gradient is needed", "an argument that requires one")
    tensors = [t for t in (out, x, b) if type(t) in (Tensor, torch.nn.Parameter)]
    if len(tensors) < 3 or is_transformed() or _is_alias(out, x) or _is_alias(out, b):
        _check(x, b, scale, out)
        return out.copy_(fourier_features(x, b, scale))  # a kernel could overwrite what it has yet to read
    return _op(x, b, scale, out)


def _is_alias(a: Tensor, b: Tensor) -> bool:
    return a.untyped_storage() is b.untyped_storage()


def _check(x: Tensor, b: Tensor, scale: float, out: Tensor | None) -> None:
    _checks.float_tensor("x", x)
    _checks.matching("b", b, x, (x.shape[-1], "frequencies"), or_float32=True)
    _checks.number("scale", scale, -MAX_SCALE, MAX_SCALE)
    if out is not None:
        _checks.matching("out", out, x, (*x.shape[:-1], 2 * b.shape[1]))
        if any(step == 0 and size > 1 for size, step in zip(out.shape, out.stride(), strict=True)):
            _checks.fail("out", "have memory for each element", f"the strides {list(out.stride())}")


def _backward(
    needs: Sequence[bool],
    grads: Sequence[Tensor],
    x: Tensor,
    b: Tensor,
    scale: float,
    _: None,
    result: Tensor,
) -> tuple[Tensor | None, ...]:
    if result.itemsize == 2:  # too coarse to sum over many points
        result = _op(x.float(), b.float(), scale, None)
    return *reference.gradients(needs, grads[0], x, b, scale, result), None, None


class _Values(torch.autograd.Function):
    """The op on detached tensors, in a form that `torch.func` can batch."""

    @staticmethod
    def forward(x: Tensor, b: Tensor, scale: float) -> Tensor:
        return _op.untransformed(x, b, scale, None)

    @staticmethod
    def setup_context(*_: Any) -> None:
        """Nothing is differentiated."""

    @staticmethod
    def jvp(*_: Any) -> None:
        """Nothing is differentiated."""

    @staticmethod
    def vmap(info: Any, axes: tuple[Any, ...], x: Tensor, b: Tensor, scale: float) -> tuple[Tensor, int]:
        x = x.expand(info.batch_size, *x.shape) if axes[0] is None else x.movedim(axes[0], 0)
        if axes[1] is None:
            return _Values.apply(x, b, scale), 0
        pairs = zip(x, b.movedim(axes[1], 0), strict=True)
        return torch.stack([_Values.apply(*pair, scale) for pair in pairs]), 0


# `out` is None whenever the call is traced, so the registered operator changes no argument.
_op = Op(
    "fourier_features(Tensor x, Tensor b, float scale, Tensor? out) -> Tensor",
    check=_check,
    reference=reference.fourier_features,
    backward=_backward,
    backward_uses_result=True,
)
