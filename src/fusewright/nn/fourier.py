"""Fourier features, and a physics-informed network on top of them."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fusewright.ops.fourier_derivatives import ACTIVATIONS, check, fourier_derivatives, reference
from fusewright.ops.fourier_features import fourier_features
from fusewright.runtime.autocast import is_autocasting
from fusewright.runtime.checks import Checks

_checks = Checks("FourierMLP")


class FourierFeatures(nn.Module):
    """`fourier_features(x, b)`, where `b[in_features, frequencies]` is drawn from N(0, sigma²).

    `b` is a parameter if `learnable`, and else a buffer. It stays float32 when the module is cast to
    16 bits, because rounding would change the frequencies.
    """

    b: Tensor

    def __init__(
        self,
        in_features: int,
        frequencies: int,
        sigma: float = 1.0,
        *,
        learnable: bool = False,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        checks = Checks("FourierFeatures")
        checks.integer("in_features", in_features, 1)
        checks.integer("frequencies", frequencies, 1)
        checks.number("sigma", sigma, 0)
        self.in_features, self.frequencies, self.sigma = in_features, frequencies, sigma
        self.out_features = 2 * frequencies
        dtype = torch.promote_types(dtype or torch.get_default_dtype(), torch.float32)
        b = torch.empty(in_features, frequencies, device=device, dtype=dtype)
        self.b = nn.Parameter(b) if learnable else nn.Buffer(b)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        nn.init.normal_(self.b, std=self.sigma)

    def forward(self, x: Tensor) -> Tensor:
        return fourier_features(x, self.b)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        def keep_float32(tensor: Tensor) -> Tensor:
            result = fn(tensor)
            downcast = result.itemsize < 4 <= tensor.itemsize
            return tensor.to(result.device, torch.float32) if downcast else result

        return super()._apply(keep_float32, recurse)

    def extra_repr(self) -> str:
        learnable = isinstance(self.b, nn.Parameter)
        return f"{self.in_features}, {self.frequencies}, sigma={self.sigma}, learnable={learnable}"


@dataclass(frozen=True)
class Derivatives:
    """A network's output at some points, and its derivatives with respect to their coordinates."""

    u: Tensor  # [..., out]
    du: Tensor  # [..., out, in]
    d2u: Tensor  # [..., out, in]: ∂²u/∂xᵢ²
    hessian: Tensor | None = None  # [..., out, in, in], if requested

    @property
    def laplacian(self) -> Tensor:
        """`[..., out]`"""
        return self.d2u.sum(-1)


class FourierMLP(nn.Module):
    """Fourier features, `depth` hidden layers of `width` units, and a linear output.

    The hidden layers after the first are stacked in `hidden_weight` and `hidden_bias`, which are None
    if there are none. Weights are Xavier-uniform and biases zero.
    """

    def __init__(
        self,
        in_features: int,
        out_features: int,
        *,
        frequencies: int = 64,
        sigma: float = 1.0,
        width: int = 64,
        depth: int = 4,
        activation: str = "tanh",
        learnable: bool = False,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        for name, size in (("out_features", out_features), ("width", width), ("depth", depth)):
            _checks.integer(name, size, 1)
        _checks.choice("activation", activation, ACTIVATIONS)
        self.in_features, self.out_features = in_features, out_features
        self.width, self.depth, self.activation = width, depth, activation
        self.features = FourierFeatures(
            in_features, frequencies, sigma, learnable=learnable, device=device, dtype=dtype
        )

        def parameter(*shape: int) -> Any:
            return nn.Parameter(torch.empty(shape, device=device, dtype=dtype)) if all(shape) else None

        self.first_weight, self.first_bias = parameter(width, 2 * frequencies), parameter(width)
        self.hidden_weight, self.hidden_bias = parameter(depth - 1, width, width), parameter(depth - 1, width)
        self.last_weight, self.last_bias = parameter(out_features, width), parameter(out_features)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        """Does not reset `features`."""
        layers = self._weights_and_biases()
        for weight, bias in zip(layers[::2], layers[1::2], strict=True):
            bound = math.sqrt(6 / sum(weight.shape[-2:]))
            nn.init.uniform_(weight, -bound, bound)
            nn.init.zeros_(bias)

    def forward(self, x: Tensor) -> Tensor:
        self._check_points(x)
        h = self.features(x)
        *hidden, (weight, bias) = reference.linear_layers(self._weights_and_biases())
        for layer in hidden:
            h = F.linear(h, *layer)
            h = h.tanh() if self.activation == "tanh" else h.sin()
        return F.linear(h, weight, bias)

    def derivatives(self, x: Tensor, *, hessian: bool = False) -> Derivatives:
        """The output at `x[..., in_features]` with its first and second derivatives, in one launch.

        All are differentiable, and autocast does not downcast them. More than 4 inputs, 128 units or 8
        layers, float64, and the full `hessian` fall back to the same recurrence in PyTorch.
        """
        self._check_points(x)
        args = (x, self.features.b, *self._weights_and_biases())
        if not hessian:
            return Derivatives(*fourier_derivatives(*args, activation=self.activation))
        check(_checks, *args, self.activation)
        u, du, mixed = reference.propagate_jets(*args, self.activation, mixed=True)
        full = mixed.unflatten(-1, (self.in_features, self.in_features))
        return Derivatives(u, du, full.diagonal(dim1=-2, dim2=-1), full)

    def _weights_and_biases(self) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor, Tensor]:
        first, hidden = self.first_weight, (self.hidden_weight, self.hidden_bias)
        if self.depth == 1:
            hidden = first.new_empty(0, self.width, self.width), first.new_empty(0, self.width)
        return first, self.first_bias, *hidden, self.last_weight, self.last_bias

    def _check_points(self, x: Tensor) -> None:
        _checks.float_tensor("x", x)
        if x.shape[-1] != self.in_features:
            _checks.fail("x", f"have shape [..., {self.in_features}]", list(x.shape))
        weight = self.first_weight
        if x.device != weight.device:
            _checks.fail("x", f"be on the module's device, {weight.device}", x.device)
        if x.dtype != weight.dtype and not (is_autocasting() and x.itemsize == 2):
            _checks.fail("x", f"have the module's dtype, {weight.dtype}", x.dtype, TypeError)

    def extra_repr(self) -> str:
        sizes = f"out_features={self.out_features}, width={self.width}, depth={self.depth}"
        return f"{sizes}, activation={self.activation!r}"
