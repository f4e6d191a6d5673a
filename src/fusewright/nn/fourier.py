"""Fourier features, and a physics-informed network on top of them."""

import math
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from functools import partial
from typing import Any, Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fusewright.nn.derivatives import (
    Derivatives,
    OutputTransform,
    chain_rule,
    checked_output,
    nested_autograd,
    with_hessian,
)
from fusewright.ops.fourier_derivatives import ACTIVATIONS, fourier_derivatives, reference
from fusewright.ops.fourier_features import fourier_features
from fusewright.runtime import compat
from fusewright.runtime.autocast import is_autocasting
from fusewright.runtime.checks import Checks

_checks = Checks("FourierMLP")
_ACTIVATE: dict[str, Callable[[Tensor], Tensor]] = {"tanh": torch.tanh, "sin": torch.sin, "silu": F.silu}
_being_differentiated: ContextVar[tuple[nn.Module, ...]] = ContextVar("being_differentiated", default=())


class _ForwardUsesDerivatives(Exception):
    """`derivatives` called a module, whose `forward` or hook called `derivatives`."""


class FourierFeatures(nn.Module):
    """Random Fourier features: `fourier_features(x, b)`, with `b` drawn from N(0, sigma²).

    `sigma` is one number, or one per input. `b[in_features, frequencies]` is a parameter if `learnable`, and
    else a buffer. It stays float32 when the module is cast to 16 bits, because rounding would change the
    frequencies.
    """

    b: Tensor

    def __init__(
        self,
        in_features: int,
        frequencies: int,
        sigma: float | Sequence[float] = 1.0,
        *,
        learnable: bool = False,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        checks = Checks("FourierFeatures")
        checks.integer("in_features", in_features, 1)
        checks.integer("frequencies", frequencies, 1)
        self.in_features, self.frequencies = in_features, frequencies
        self.sigma = _checked_sigma(checks, sigma, in_features)
        self.out_features = 2 * frequencies
        dtype = torch.promote_types(dtype or torch.get_default_dtype(), torch.float32)
        b = torch.empty(in_features, frequencies, device=device, dtype=dtype)
        self.b = nn.Parameter(b) if learnable else nn.Buffer(b)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        """Draw new frequencies `b`."""
        if isinstance(self.sigma, tuple):
            with torch.no_grad():
                self.b.normal_().mul_(self.b.new_tensor(self.sigma)[:, None])
        else:
            nn.init.normal_(self.b, std=self.sigma)

    def forward(self, x: Tensor) -> Tensor:
        """Return the sines and cosines `[..., 2 * frequencies]` of the points `x[..., in_features]`."""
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


class FourierMLP(nn.Module):
    """A physics-informed network: Fourier features, `depth` layers of `width` units, and a linear output.

    With `frequencies=0` the first layer takes the points themselves. `output_transform(x, u)` is applied
    last, for example to impose boundary values, and must treat each point by itself.

    The hidden layers after the first are stacked in `hidden_weight` and `hidden_bias`, which are None
    if there are none. Weights are Xavier-uniform and biases zero.
    """

    def __init__(
        self,
        in_features: int,
        out_features: int,
        *,
        frequencies: int = 64,
        sigma: float | Sequence[float] = 1.0,
        width: int = 64,
        depth: int = 4,
        activation: str = "tanh",
        learnable: bool = False,
        output_transform: OutputTransform | None = None,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        for name, size in (("out_features", out_features), ("width", width), ("depth", depth)):
            _checks.integer(name, size, 1)
        _checks.integer("in_features", in_features, 1)
        _checks.integer("frequencies", frequencies, 0)
        _checks.choice("activation", activation, ACTIVATIONS)
        if output_transform is not None and not callable(output_transform):
            _checks.fail("output_transform", "be a function of (x, u)", repr(output_transform), TypeError)
        self.in_features, self.out_features = in_features, out_features
        self.width, self.depth, self.activation = width, depth, activation
        self.features: Any = (
            FourierFeatures(in_features, frequencies, sigma, learnable=learnable, device=device, dtype=dtype)
            if frequencies
            else nn.Identity()
        )
        self.output_transform = output_transform

        def parameter(*shape: int) -> Any:
            return nn.Parameter(torch.empty(shape, device=device, dtype=dtype)) if all(shape) else None

        num_features = 2 * frequencies or in_features
        self.first_weight, self.first_bias = parameter(width, num_features), parameter(width)
        self.hidden_weight, self.hidden_bias = parameter(depth - 1, width, width), parameter(depth - 1, width)
        self.last_weight, self.last_bias = parameter(out_features, width), parameter(out_features)
        self.reset_parameters()

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        if not hasattr(self, "output_transform"):  # pickled by a release without it
            self.output_transform = None

    def reset_parameters(self) -> None:
        """Draw Xavier-uniform weights, and zero the biases. The frequencies in `features` stay."""
        layers = self._weights_and_biases()
        for weight, bias in zip(layers[::2], layers[1::2], strict=True):
            bound = math.sqrt(6 / sum(weight.shape[-2:]))
            nn.init.uniform_(weight, -bound, bound)
            nn.init.zeros_(bias)

    def forward(self, x: Tensor) -> Tensor:
        """Return the output `[..., out_features]` at the points `x[..., in_features]`."""
        self._check_points(x)
        h = self.features(x)
        *hidden, (weight, bias) = reference.linear_layers(self._weights_and_biases())
        for layer in hidden:
            h = _ACTIVATE[self.activation](F.linear(h, *layer))
        u = F.linear(h, weight, bias)
        return u if self.output_transform is None else self._transform(x, u)

    def derivatives(self, x: Tensor, *, hessian: bool = False) -> Derivatives:
        """The output at `x[..., in_features]` with its first and second derivatives, in one launch.

        All are differentiable, and autocast does not downcast them. More than 4 inputs, 128 units or 8
        layers, and float64, take the same recurrence in PyTorch.

        Hooks and an overridden `forward` are followed, by nested autograd. But a subclass that builds on this
        method, by overriding it or by calling it in `forward`, gets the derivatives of `FourierMLP.forward`.
        """
        if not _is_plain(self, FourierMLP) and type(self).derivatives is FourierMLP.derivatives:
            if (found := _differentiate_call(self, x, hessian)) is not None:
                return found
        self._check_points(x)
        if _is_plain(features := self.features, FourierFeatures):
            b = features.b
        elif _is_plain(features, nn.Identity):
            b = x.new_empty(self.in_features, 0)
        else:
            return nested_autograd(partial(FourierMLP.forward, self), x, hessian)
        results = fourier_derivatives(
            x, b, *self._weights_and_biases(), activation=self.activation, hessian=bool(hessian)
        )
        found = with_hessian(*results) if hessian else Derivatives(*results)
        return found if self.output_transform is None else chain_rule(x, found, self._transform)

    def _transform(self, x: Tensor, u: Tensor) -> Tensor:
        assert self.output_transform is not None
        return checked_output("output_transform", self.output_transform(x, u), x)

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


def _checked_sigma(checks: Checks, sigma: Any, in_features: int) -> float | tuple[float, ...]:
    sigma = sigma.tolist() if hasattr(sigma, "tolist") else sigma
    if not isinstance(sigma, list | tuple):
        checks.number("sigma", sigma, 0)
        return sigma
    if len(sigma) != in_features:
        checks.fail("sigma", f"be one number, or one for each of the {in_features} inputs", sigma)
    for value in sigma:
        checks.number("sigma", value, 0)
    return tuple(sigma)


def _is_plain(module: nn.Module, cls: type[nn.Module]) -> bool:
    """Whether calling `module` runs `cls.forward` and nothing else."""
    return (
        type(module).forward is cls.forward
        and type(module).__call__ is cls.__call__
        and "forward" not in module.__dict__
        and not compat.may_be_hooked(module)
    )


def _differentiate_call(module: nn.Module, x: Tensor, hessian: bool) -> Derivatives | None:
    """The derivatives of `module(x)`, or None if that call asks for the module's derivatives itself."""
    _checks.float_tensor("x", x)
    if module in (active := _being_differentiated.get()):
        raise _ForwardUsesDerivatives
    token = _being_differentiated.set((*active, module))
    try:
        return nested_autograd(module, x, hessian)
    except _ForwardUsesDerivatives:
        return None
    finally:
        _being_differentiated.reset(token)
