"""Compare an op with its float64 reference, on any inputs."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from fusewright.ops.fourier_derivatives import fourier_derivatives
from fusewright.ops.gated_delta_rule import gated_delta_rule
from fusewright.ops.sample import sample
from fusewright.ops.sample.filters import Filters
from fusewright.ops.sample.reference import sorted_weights
from fusewright.runtime.backend import backend
from fusewright.runtime.checks import Checks
from fusewright.runtime.spec import Random

__all__ = ["Comparison", "Difference", "compare"]


@dataclass(frozen=True)
class Difference:
    """The error of one result against float64, and its tolerance."""

    name: str
    error: float
    allowed: float

    @property
    def ok(self) -> bool:
        """Whether the error is within the tolerance."""
        return self.error <= self.allowed

    def __str__(self) -> str:
        return f"{self.name}: error {self.error:.3g}, allowed {self.allowed:.3g}"

    @staticmethod
    def between(name: str, ours: Tensor, plain: Tensor, exact: Tensor, wide_units: int = 8) -> "Difference":
        """Compare `ours` with PyTorch's results in the same dtype (`plain`) and in float64 (`exact`).

        The error is the maximum absolute error. The tolerance is twice PyTorch's error, plus a floor in
        ULPs of the largest value: 1 for 16-bit types and `wide_units` for wider ones. Integers must be equal.
        """
        if ours.shape != plain.shape or ours.dtype != plain.dtype:
            return Difference(name, math.inf, 0.0)
        if not ours.is_floating_point():
            return Difference(name, float((ours != exact).sum()), 0.0)
        # Elements where PyTorch overflows do not widen the tolerance, and the same overflow is no error.
        finite = plain.isfinite() & exact.isfinite()
        same_overflow = ~finite & ((ours == plain) | (ours.isnan() & plain.isnan()))
        error = _max_abs((ours.double() - exact).masked_fill(same_overflow, 0).nan_to_num(math.inf, math.inf))
        ulps = 1 if ours.dtype.itemsize == 2 else wide_units
        info = torch.finfo(ours.dtype)
        floor = ulps * info.eps * max(_max_abs(exact[exact.isfinite()]), info.tiny)
        return Difference(name, error, 2 * _max_abs((plain.double() - exact)[finite]) + floor)


@dataclass(frozen=True)
class Comparison:
    """The differences of an op's outputs and gradients. True if all are within tolerance."""

    differences: tuple[Difference, ...]

    @property
    def ok(self) -> bool:
        """Whether every difference is within its tolerance."""
        return all(difference.ok for difference in self.differences)

    @property
    def worst(self) -> Difference:
        """The difference that is largest relative to its tolerance."""
        return max(self.differences, key=lambda d: (not d.ok, d.error / d.allowed if d.allowed else 0))

    def __bool__(self) -> bool:
        return self.ok

    def __str__(self) -> str:
        return "\n".join(f"{d}: {'ok' if d.ok else 'MISMATCH'}" for d in self.differences)


def compare(op: Callable[..., Any], *args: Any, **kwargs: Any) -> Comparison:
    """Run `op(*args, **kwargs)` on the current backend, and compare it with the float64 reference.

    Gradients are compared for every tensor that requires one. The arguments and their `.grad` are not
    modified. `sample` is random, so its samples are tested against the expected distribution.
    """
    if op is sample:
        return _compare_samples(*args, **kwargs)
    ours = _outputs_and_grads(op, args, kwargs, float64=False)
    with backend("reference"):
        plain = _outputs_and_grads(op, args, kwargs, float64=False)
        exact = _outputs_and_grads(op, args, kwargs, float64=True)
    missing = torch.empty(0, dtype=torch.bool)
    ulps = 32 if op is fourier_derivatives else 8  # its matmuls keep 22 of float32's 24 bits
    if op is gated_delta_rule and ours["output 0"].dtype == torch.bfloat16:
        ulps = 2**16  # the float32 state is a sum of bfloat16 products, so its floor is one ULP of those
    return Comparison(
        tuple(
            Difference.between(name, ours.get(name, missing), plain[name], exact[name], ulps)
            for name in exact
        )
    )


def _outputs_and_grads(
    op: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any], *, float64: bool
) -> dict[str, Tensor]:
    """Outputs and gradients by name. The upstream gradients are the same in every dtype."""
    leaves: dict[str, Tensor] = {}

    def detached(name: object, value: Any) -> Any:
        if not isinstance(value, Tensor) or not value.is_floating_point():
            return value
        copy = value.detach().double() if float64 else value.detach()
        if value.requires_grad:
            leaves[f"gradient of argument {name}"] = copy.requires_grad_()
        return copy

    with torch.enable_grad():
        result = op(
            *[detached(*item) for item in enumerate(args)], **{k: detached(k, v) for k, v in kwargs.items()}
        )
    outputs = (result,) if isinstance(result, Tensor) else tuple(result)
    results = {f"output {i}": output.detach() for i, output in enumerate(outputs)}
    if differentiable := {i: output for i, output in enumerate(outputs) if output.requires_grad and leaves}:
        grad_outputs = [
            Random(torch.bfloat16, out.device, seed=i + 1)(*out.shape).to(out)
            for i, out in differentiable.items()
        ]
        grads = torch.autograd.grad(
            list(differentiable.values()), list(leaves.values()), grad_outputs, materialize_grads=True
        )
        results.update(zip(leaves, grads, strict=True))
    return results


def _compare_samples(
    logits: Tensor,
    *,
    temperature: float = 1.0,
    top_k: int | None = None,
    top_p: float | None = None,
    min_p: float | None = None,
    generator: torch.Generator | None = None,
) -> Comparison:
    sampled = sample(
        logits, temperature=temperature, top_k=top_k, top_p=top_p, min_p=min_p, generator=generator
    )
    filters = Filters.checked(Checks("sample"), temperature, top_k, top_p, min_p)
    if filters.temperature == 0:
        filters = Filters(temperature=1.0, top_p=0.0)  # only the first token is kept
    weights, ids = sorted_weights(logits.detach().double().reshape(-1, logits.shape[-1]), *filters)
    probs = weights / weights.sum(-1, keepdim=True)
    hit = ids == sampled.reshape(-1, 1)
    token_prob, token_cdf = (probs * hit).sum(-1).cpu(), (probs.cumsum(-1) * hit).sum(-1).cpu()

    # Randomised probability integral transform: place each sample uniformly in its token's CDF interval.
    # Correct samples are then uniform on [0, 1], and exceed this Kolmogorov-Smirnov bound with p < 1e-6.
    rows = max(len(token_prob), 1)
    jitter = torch.rand(len(token_prob), generator=torch.Generator().manual_seed(0))
    uniforms = token_cdf - token_prob * jitter
    distance = _max_abs(uniforms.sort().values - (torch.arange(len(token_prob)) + 0.5) / rows)
    return Comparison(
        (
            Difference("draws that the filters exclude", float((token_prob == 0).sum()), 0.0),
            Difference("distance from the distribution", distance, 2.7 / math.sqrt(rows)),
        )
    )


def _max_abs(x: Tensor) -> float:
    return float(x.detach().abs().max()) if x.numel() else 0.0
