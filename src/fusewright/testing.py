"""Measure an op against its float64 reference, on any tensors you like."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from fusewright.ops.fourier_derivatives import fourier_derivatives
from fusewright.ops.sample import sample
from fusewright.ops.sample.filters import Filters
from fusewright.ops.sample.reference import ranked_weights
from fusewright.runtime.backend import backend
from fusewright.runtime.checks import Checks
from fusewright.runtime.spec import Random

__all__ = ["Comparison", "Difference", "compare"]


@dataclass(frozen=True)
class Difference:
    """How far one result is from float64."""

    name: str
    error: float
    allowed: float

    @property
    def ok(self) -> bool:
        return self.error <= self.allowed

    def __str__(self) -> str:
        return f"{self.name}: error {self.error:.3g}, allowed {self.allowed:.3g}"

    @staticmethod
    def between(name: str, ours: Tensor, plain: Tensor, exact: Tensor, wide_units: int = 8) -> "Difference":
        """Judge `ours`, given what plain PyTorch gives in the same dtype and in float64.

        The error is the largest absolute one. It may be twice PyTorch's, plus a floor in units in the
        last place of the largest value: 1 for 16-bit types and 8 for wider ones. Integers must be equal.
        """
        if ours.shape != plain.shape or ours.dtype != plain.dtype:
            return Difference(name, math.inf, 0.0)
        if not ours.is_floating_point():
            return Difference(name, float((ours != exact).sum()), 0.0)
        # Where PyTorch overflows, its error sets no standard, and overflowing alike is no fault.
        finite = plain.isfinite() & exact.isfinite()
        alike = ~finite & ((ours == plain) | (ours.isnan() & plain.isnan()))
        error = _largest((ours.double() - exact).masked_fill(alike, 0).nan_to_num(math.inf, math.inf))
        units = 1 if ours.dtype.itemsize == 2 else wide_units
        info = torch.finfo(ours.dtype)
        floor = units * info.eps * max(_largest(exact[exact.isfinite()]), info.tiny)
        return Difference(name, error, 2 * _largest((plain.double() - exact)[finite]) + floor)


@dataclass(frozen=True)
class Comparison:
    """The differences of an op's outputs and gradients. True if all are within what is allowed."""

    differences: tuple[Difference, ...]

    @property
    def ok(self) -> bool:
        return all(difference.ok for difference in self.differences)

    @property
    def worst(self) -> Difference:
        """The difference that uses most of what it is allowed."""
        return max(self.differences, key=lambda d: (not d.ok, d.error / d.allowed if d.allowed else 0))

    def __bool__(self) -> bool:
        return self.ok

    def __str__(self) -> str:
        return "\n".join(f"{d}: {'ok' if d.ok else 'MISMATCH'}" for d in self.differences)


def compare(op: Callable[..., Any], *args: Any, **kwargs: Any) -> Comparison:
    """Run `op(*args, **kwargs)` on the current backend, and compare it with the float64 reference.

    Gradients are compared for every tensor that requires one. The arguments and their `.grad` are left
    as they are. `sample` has no single right answer, so its draws are tested against the distribution.
    """
    if op is sample:
        return _compare_draws(*args, **kwargs)
    ours = _results(op, args, kwargs, wide=False)
    with backend("reference"):
        plain = _results(op, args, kwargs, wide=False)
        exact = _results(op, args, kwargs, wide=True)
    missing = torch.empty(0, dtype=torch.bool)
    units = 32 if op is fourier_derivatives else 8  # its products keep 22 of float32's 24 bits
    return Comparison(
        tuple(
            Difference.between(name, ours.get(name, missing), plain[name], exact[name], units)
            for name in exact
        )
    )


def _results(
    op: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any], *, wide: bool
) -> dict[str, Tensor]:
    """Outputs and gradients by name. The upstream gradients are the same in every dtype."""
    leaves: dict[str, Tensor] = {}

    def fresh(name: object, value: Any) -> Any:
        if not isinstance(value, Tensor) or not value.is_floating_point():
            return value
        copy = value.detach().double() if wide else value.detach()
        if value.requires_grad:
            leaves[f"gradient of argument {name}"] = copy.requires_grad_()
        return copy

    with torch.enable_grad():
        result = op(
            *[fresh(*item) for item in enumerate(args)], **{k: fresh(k, v) for k, v in kwargs.items()}
        )
    outputs = (result,) if isinstance(result, Tensor) else tuple(result)
    results = {f"output {i}": output.detach() for i, output in enumerate(outputs)}
    if tracked := {i: output for i, output in enumerate(outputs) if output.requires_grad and leaves}:
        upstream = [
            Random(torch.bfloat16, out.device, seed=i + 1)(*out.shape).to(out) for i, out in tracked.items()
        ]
        grads = torch.autograd.grad(
            list(tracked.values()), list(leaves.values()), upstream, materialize_grads=True
        )
        results.update(zip(leaves, grads, strict=True))
    return results


def _compare_draws(
    logits: Tensor,
    *,
    temperature: float = 1.0,
    top_k: int | None = None,
    top_p: float | None = None,
    min_p: float | None = None,
    generator: torch.Generator | None = None,
) -> Comparison:
    drawn = sample(
        logits, temperature=temperature, top_k=top_k, top_p=top_p, min_p=min_p, generator=generator
    )
    filters = Filters.checked(Checks("sample"), temperature, top_k, top_p, min_p)
    if filters.temperature == 0:
        filters = Filters(temperature=1.0, top_p=0.0)  # only the first token is kept
    weights, ids = ranked_weights(logits.detach().double().reshape(-1, logits.shape[-1]), *filters)
    p = weights / weights.sum(-1, keepdim=True)
    hit = ids == drawn.reshape(-1, 1)
    own, through = (p * hit).sum(-1).cpu(), (p.cumsum(-1) * hit).sum(-1).cpu()

    # Spread each draw evenly over its token's stretch of the cumulative distribution. Right draws then
    # are uniform on [0, 1], and exceed this Kolmogorov-Smirnov distance less than once in a million.
    rows = max(len(own), 1)
    spread = through - own * torch.rand(len(own), generator=torch.Generator().manual_seed(0))
    distance = _largest(spread.sort().values - (torch.arange(len(own)) + 0.5) / rows)
    return Comparison(
        (
            Difference("draws that the filters exclude", float((own == 0).sum()), 0.0),
            Difference("distance from the distribution", distance, 2.7 / math.sqrt(rows)),
        )
    )


def _largest(x: Tensor) -> float:
    return float(x.detach().abs().max()) if x.numel() else 0.0
