"""Depthwise 1D convolution."""

from fusewright.runtime.checks import Checks
from fusewright.runtime.layout import cdiv
from fusewright.webgpu.core import Core
from fusewright.webgpu.tensor import Tensor


def conv1d(
    self: Core, x: Tensor, weight: Tensor, bias: Tensor | None = None, *, padding: str = "same"
) -> Tensor:
    """Depthwise, on `x[..., channels, length]`, with `weight[channels, taps]` or `[channels, 1, taps]`.

    The length is kept: `padding` is "same", as in PyTorch, or "causal", which pads on the left alone.
    """
    self.check("conv1d", "x", x, least_dims=2)
    channels, length = x.shape[-2:]
    weight_shape = (channels, 1, "taps") if getattr(weight, "ndim", 0) == 3 else (channels, "taps")
    self.check("conv1d", "weight", weight, weight_shape)
    if bias is not None:
        self.check("conv1d", "bias", bias, (channels,))
    Checks("conv1d").integer("the number of taps", kernel_size := weight.shape[-1], 1)
    Checks("conv1d").choice("padding", padding, ("same", "causal"))
    out = self.empty(x.shape, op="conv1d")
    pad_left = kernel_size - 1 if padding == "causal" else (kernel_size - 1) // 2
    uniforms = {"count": x.size, "channels": channels, "length": length}
    uniforms |= {"kernel_size": kernel_size, "pad_left": pad_left}
    reads = {"x": x, "weight": weight, "bias": bias}
    self.run("conv1d", cdiv(x.size, 256), reads, {"out": out}, uniforms, flops=20.0 * kernel_size * x.size)
    return out
