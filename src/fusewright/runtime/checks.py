"""Argument checks. Every message names the op, the argument, what was expected and what came."""

import math
import numbers
from collections.abc import Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor

FLOAT_DTYPES = (torch.float32, torch.float16, torch.bfloat16, torch.float64)
INTEGERS: tuple[Any, ...] = (int, numbers.Integral, torch.SymInt)
_REALS: tuple[Any, ...] = (float, numbers.Real, torch.SymFloat)


class Checks:
    """The checks of one op, or of anything else with a name to put in its errors."""

    def __init__(self, owner: str) -> None:
        self.owner = owner

    def fail(self, name: str, expected: str, got: object, error: type[Exception] = ValueError) -> NoReturn:
        raise error(f"{self.owner}: {name} must {expected}, got {got}")

    def dense(self, name: str, value: Any) -> None:
        if not isinstance(value, Tensor):
            self.fail(name, "be a tensor", type(value).__name__, TypeError)
        if value.layout != torch.strided:
            self.fail(name, "be a dense tensor", value.layout, TypeError)

    def on_device(self, name: str, value: Tensor, first: Tensor) -> None:
        if value.device != first.device:
            self.fail(name, f"be on the input's device, {first.device}", value.device)

    def shape(self, name: str, got: Sequence[int], expected: Sequence[int | str]) -> None:
        """Strings in `expected` stand for free sizes."""
        sizes = zip(expected, got, strict=False)
        if len(got) != len(expected) or any(not isinstance(dim, str) and dim != size for dim, size in sizes):
            self.fail(name, f"have shape [{', '.join(map(str, expected))}]", list(got))

    def float_tensor(self, name: str, value: Any) -> None:
        """A dense floating-point tensor with at least one dimension."""
        self.dense(name, value)
        if value.dtype not in FLOAT_DTYPES:
            self.fail(name, "be float32, float16, bfloat16 or float64", value.dtype, TypeError)
        if value.ndim == 0:
            self.fail(name, "have at least one dimension", "a scalar")

    def matching(
        self,
        name: str,
        value: Any,
        first: Tensor,
        shape: tuple[int | str, ...],
        *,
        or_float32: bool = False,
        any_float: bool = False,
    ) -> None:
        """A tensor with the device and dtype of `first`. Strings in `shape` stand for free sizes."""
        self.float_tensor(name, value)
        self.on_device(name, value, first)
        if value.dtype != first.dtype and not any_float and not (or_float32 and value.dtype == torch.float32):
            self.fail(name, f"have the input's dtype, {first.dtype}", value.dtype, TypeError)
        self.shape(name, value.shape, shape)

    def choice(self, name: str, value: Any, choices: tuple[str, ...]) -> None:
        if not isinstance(value, str) or value not in choices:
            self.fail(name, f"be one of {', '.join(choices)}", repr(value))

    def integer(self, name: str, value: Any, low: int, high: int | None = None) -> None:
        if isinstance(value, bool) or not isinstance(value, INTEGERS):
            self.fail(name, "be an integer", repr(value), TypeError)
        if value < low or (high is not None and value > high):
            self.fail(name, f"be at least {low}" if high is None else f"be from {low} to {high}", value)

    def number(self, name: str, value: Any, low: float, high: float = math.inf) -> None:
        """A finite real number from `low` to `high`."""
        if isinstance(value, bool) or not isinstance(value, _REALS):
            self.fail(name, "be a number", repr(value), TypeError)
        if not low <= value <= high or value == math.inf:
            bounds = f"finite and at least {low}" if high == math.inf else f"from {low} to {high}"
            self.fail(name, f"be {bounds}", value)
