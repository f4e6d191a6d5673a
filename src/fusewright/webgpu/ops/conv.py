"""Depthwise 1D convolution."""

import math

from fusewright.runtime.checks import Checks
from fusewright.runtime.layout import cdiv
from fusewright.webgpu.core import Core
from fusewright.webgpu.ops.reduce import sum_to_size
from fusewright.webgpu.tensor import Tensor


def conv1d(
    self: Core, x: Tensor, weight: Tensor, bias: Tensor | None = None, *, padding: str = "same"
) -> Tensor:
    """Return the depthwise convolution of `x[..., channels, length]` with `weight[channels, taps]`.

    `weight` may also be `[channels, 1, taps]`. The length is kept: `padding` is "same", as in PyTorch, or
    "causal", which pads on the left alone.
    """
    return _convolve(self, x, weight, bias, _check_conv1d(self, "conv1d", x, weight, bias, padding))


def conv1d_backward(
    self: Core, grad_out: Tensor, x: Tensor, weight: Tensor, bias: Tensor | None = None, *,
    padding: str = "same",
) -> tuple[Tensor, Tensor, Tensor | None]:  # fmt: skip
    """Return the gradients of `conv1d` for `x`, `weight` and `bias`."""
    op = "conv1d_backward"
    pad_left = _check_conv1d(self, op, x, weight, bias, padding)
    self.check(op, "grad_out", grad_out, x.shape)
    (*batch_shape, channels, length), kernel_size = x.shape, weight.shape[-1]
    grad_x = _convolve(self, grad_out, weight, None, kernel_size - 1 - pad_left, flipped=True)
    per_sample = self.empty((math.prod(batch_shape), channels, kernel_size), op=op)
    self.run(
        "conv1d_backward_weight",
        per_sample.size,
        {"x": x, "grad": grad_out},
        {"out": per_sample},
        {"length": length, "kernel_size": kernel_size, "pad_left": pad_left},
        flops=20.0 * kernel_size * x.size,
        THREADS=64,
    )
    grad_weight = sum_to_size(self, per_sample, (channels, kernel_size)).reshape(weight.shape)
    return (
        grad_x,
        grad_weight,
        bias and sum_to_size(self, grad_out, (channels, 1), copy=True).reshape(channels),
    )


def _check_conv1d(core: Core, op: str, x: Tensor, weight: Tensor, bias: Tensor | None, padding: str) -> int:
    """Returns the padding on the left."""
    core.check(op, "x", x, least_dims=2)
    channels = x.shape[-2]
    weight_shape = (channels, 1, "taps") if getattr(weight, "ndim", 0) == 3 else (channels, "taps")
    core.check(op, "weight", weight, weight_shape)
    if bias is not None:
        core.check(op, "bias", bias, (channels,))
    Checks(op).integer("the number of taps", kernel_size := weight.shape[-1], 1)
    Checks(op).choice("padding", padding, ("same", "causal"))
    return kernel_size - 1 if padding == "causal" else (kernel_size - 1) // 2


def _convolve(
    core: Core, x: Tensor, weight: Tensor, bias: Tensor | None, pad_left: int, *, flipped: bool = False
) -> Tensor:
    out, (channels, length), kernel_size = core.empty(x.shape, op="conv1d"), x.shape[-2:], weight.shape[-1]
    core.run(
        "conv1d",
        cdiv(x.size, 256),
        {"x": x, "weight": weight, "bias": bias},
        {"out": out},
        {
            "count": x.size,
            "channels": channels,
            "length": length,
            "kernel_size": kernel_size,
            "pad_left": pad_left,
        },
        flops=20.0 * kernel_size * x.size,
        FLIPPED=flipped,
    )
    return out
