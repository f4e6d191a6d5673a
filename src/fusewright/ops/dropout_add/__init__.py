"""Fused dropout and residual add, for FFNs that do not take the `ffn` kernel. Not exported."""

from collections.abc import Sequence

import torch
from torch import Tensor

from fusewright.ops.dropout_add import reference
from fusewright.runtime.checks import Checks
from fusewright.runtime.op import Op


def new_seed(device: torch.device) -> Tensor:
    """Drawn on the device from PyTorch's generator, so it works with checkpointing and CUDA graphs."""
    return torch.randint(2**62, (), device=device)


def dropout_add(y: Tensor, residual: Tensor | None, seed: Tensor | None, p: float) -> Tensor:
    """Return `residual + dropout(y)`. The same seed drops the same elements; None drops nothing."""
    return _op(y, residual, seed, p)


def _check(y: Tensor, residual: Tensor | None, seed: Tensor | None, p: float) -> None:
    check = Checks("dropout_add")
    check.float_tensor("y", y)
    check.number("p", p, 0, 1)
    if residual is not None:
        check.matching("residual", residual, y, tuple(y.shape), or_float32=True)


def _backward(
    needs: Sequence[bool], grads: Sequence[Tensor], y: Tensor, residual: None, seed: Tensor | None, p: float
) -> tuple[Tensor | None, ...]:
    grad_y = grads[0] if seed is None or not needs[0] else _gradient(grads[0], None, seed, p)
    return grad_y if needs[0] else None, grads[0] if needs[1] else None, None, None


_op = Op(
    "dropout_add(Tensor y, Tensor? residual, Tensor? seed, float p) -> Tensor",
    check=_check,
    reference=reference.dropout_add,
    backward=_backward,
    unsaved_args=(0, 1),
)
# The same kernel as a second `Op`: the fast path guards one signature, and the two passes would evict it.
_gradient = Op(
    "dropout_gradient(Tensor grad, Tensor? residual, Tensor? seed, float p) -> Tensor",
    reference=reference.dropout_add,
    plan="dropout_add.kernels:plan",
)
