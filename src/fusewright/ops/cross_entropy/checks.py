"""Argument checks shared by `cross_entropy` and `linear_cross_entropy`."""

from typing import Any

import torch
from torch import Tensor

from fusewright.runtime.checks import Checks
from fusewright.runtime.compat import is_transformed

REDUCTIONS = ("mean", "sum", "none")


def check_options(checks: Checks, ignore_index: Any, reduction: Any, smoothing: Any, softcap: Any) -> None:
    checks.integer("ignore_index", ignore_index, -(2**63), 2**63 - 1)
    checks.choice("reduction", reduction, REDUCTIONS)
    checks.number("label_smoothing", smoothing, 0, 1)
    if softcap is not None:
        checks.number("softcap", softcap, 1e-30, 1e30)


def check_loss(checks: Checks, x: Tensor, num_classes: int, target: Any, *options: Any) -> None:
    """`target` has a label for each row of `x`."""
    checks.integer("the number of classes", num_classes, 1, 2**30)
    if not isinstance(target, Tensor):
        checks.fail("target", "be a tensor", type(target).__name__, TypeError)
    if target.dtype not in (torch.int64, torch.int32):
        checks.fail("target", "hold int64 or int32 labels", target.dtype, TypeError)
    checks.on_device("target", target, x)
    if target.shape != x.shape[:-1]:
        checks.fail("target", f"have shape {list(x.shape[:-1])}, as classes come last", list(target.shape))
    check_options(checks, *options)


def check_labels(checks: Checks, target: Tensor, num_classes: int, ignore_index: int) -> None:
    """For CPU labels, which can be read without a device sync. Traced code gives NaN, as a GPU does."""
    if torch.compiler.is_compiling() or is_transformed() or type(target) is not Tensor:
        return
    invalid = target[((target < 0) | (target >= num_classes)) & (target.long() != ignore_index)]
    if len(invalid):
        checks.fail("target", f"hold labels from 0 to {num_classes - 1}, or {ignore_index}", int(invalid[0]))
