"""Fourier features: sine and cosine of projected points, without the phase error of plain float32."""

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

    Float32 results are within 2e-6 of the exact values for phases up to 1e4 rad. Autocast does not
    downcast them, and `b` may be float32 with a 16-bit `x`. Derivatives of any order are supported, except
    with `out`, which receives the result in place.
    """
    if is_compiling():
        if out is None:
            return _op(x, b, scale, None)
        _check(x, b, scale, out)
        return out.copy_(_op(x, b, scale, None))
    if out is not None:
        return _write_to_out(out, x, b, scale)
    if is_transformed():
        _check(x, b, scale, None)
        return reference.attach_derivatives(
            _DetachedFeatures.apply(x.detach(), b.detach(), scale), x, b, scale
        )
    return _op(x, b, scale, None)


def _write_to_out(out: Tensor, x: Tensor, b: Tensor, scale: float) -> Tensor:
    if gradients.requires_grad(x, b, out):
        _checks.fail("out", "be None when a gradient is needed", "an argument that requires one")
    plain_tensors = [t for t in (out, x, b) if type(t) in (Tensor, torch.nn.Parameter)]
    if len(plain_tensors) < 3 or is_transformed() or _shares_storage(out, x) or _shares_storage(out, b):
        _check(x, b, scale, out)
        return out.copy_(fourier_features(x, b, scale))  # the kernel could overwrite its inputs
    return _op(x, b, scale, out)


def _shares_storage(a: Tensor, b: Tensor) -> bool:
    return a.untyped_storage() is b.untyped_storage()


def _check(x: Tensor, b: Tensor, scale: float, out: Tensor | None) -> None:
    _checks.float_tensor("x", x)
    _checks.matching("b", b, x, (x.shape[-1], "frequencies"), or_float32=True)
    _checks.number("scale", scale, -MAX_SCALE, MAX_SCALE)
    if out is not None:
        _checks.matching("out", out, x, (*x.shape[:-1], 2 * b.shape[1]))
        if any(stride == 0 and size > 1 for size, stride in zip(out.shape, out.stride(), strict=True)):
            _checks.fail("out", "have memory for each element", f"the strides {list(out.stride())}")


def _backward(
    needs: Sequence[bool],
    grads: Sequence[Tensor],
    x: Tensor,
    b: Tensor,
    scale: float,
    out: None,
    result: Tensor,
) -> tuple[Tensor | None, ...]:
    if result.itemsize == 2:  # 16-bit features are too imprecise for a sum over many points
        result = _op(x.float(), b.float(), scale, None)
    return *reference.gradients(needs, grads[0], x, b, scale, result), None, None


class _DetachedFeatures(torch.autograd.Function):
    """The op on detached tensors, with a batching rule for `torch.func.vmap`."""

    @staticmethod
    def forward(x: Tensor, b: Tensor, scale: float) -> Tensor:
        return _op.untransformed(x, b, scale, None)

    @staticmethod
    def setup_context(*_: Any) -> None:
        """The inputs are detached."""

    @staticmethod
    def jvp(*_: Any) -> None:
        """The inputs are detached."""

    @staticmethod
    def vmap(info: Any, in_dims: tuple[Any, ...], x: Tensor, b: Tensor, scale: float) -> tuple[Tensor, int]:
        x_dim, b_dim, _ = in_dims
        x = x.expand(info.batch_size, *x.shape) if x_dim is None else x.movedim(x_dim, 0)
        if b_dim is None:
            return _DetachedFeatures.apply(x, b, scale), 0
        pairs = zip(x, b.movedim(b_dim, 0), strict=True)
        return torch.stack([_DetachedFeatures.apply(*pair, scale) for pair in pairs]), 0


# `out` is None whenever the call is traced, so the registered operator mutates no argument.
_op = Op(
    "fourier_features(Tensor x, Tensor b, float scale, Tensor? out) -> Tensor",
    check=_check,
    reference=reference.fourier_features,
    backward=_backward,
    backward_uses_result=True,
)
