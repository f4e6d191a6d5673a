"""Checking an op at one of its spec's shapes, and what the other checks share."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass

import torch

from fusewright.runtime import compat
from fusewright.runtime.spec import Random, Shape, Spec
from fusewright.testing import Comparison, compare


@dataclass(frozen=True)
class CheckResult:
    label: str
    dtype: torch.dtype
    comparison: Comparison


@contextlib.contextmanager
def poisoned_outputs() -> Iterator[None]:
    """Fill fresh tensors with NaN, so that an element no kernel wrote cannot pass by luck."""
    enabled = torch.are_deterministic_algorithms_enabled()
    warn_only = torch.is_deterministic_algorithms_warn_only_enabled()
    compat.set_deterministic(True, warn_only=True)
    try:
        yield
    finally:
        compat.set_deterministic(enabled, warn_only=warn_only)


def check_op(spec: Spec, shape: Shape, dtype: torch.dtype, device: torch.device) -> Iterator[CheckResult]:
    args = spec.inputs(Random(dtype, device), *shape)
    spec.leaves(args)
    with poisoned_outputs():
        comparison = compare(spec.op, *args, **spec.options)
    yield CheckResult(spec.label(shape), dtype, comparison)
