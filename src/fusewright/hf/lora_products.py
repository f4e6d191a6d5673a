"""The low-rank products of adapters that share an input, in PyTorch."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fusewright.ops.common.linear import as_matrix


class Metadata(NamedTuple):
    shape: torch.Size
    dtype: torch.dtype
    device: torch.device
    requires_grad: bool


class Adapter(NamedTuple):
    a: Metadata
    b: Metadata
    bias: Metadata | None
    scale: float
    dropout: float


class TorchProducts:
    """Arguments have one entry for each adapter. `low` holds their columns side by side."""

    def __init__(self, adapters: Sequence[Adapter]) -> None:
        self.adapters, self.ranks = adapters, [adapter.a.shape[0] for adapter in adapters]
        self.has_dropout = any(adapter.dropout for adapter in adapters)

    def shrink(self, xs: tuple[Tensor, ...], all_a: tuple[Tensor, ...]) -> Tensor:
        """`low`, from each adapter's input. Without dropout they are the same, and one GEMM does."""
        if self.has_dropout:
            return torch.cat([x @ a.to(x.dtype).T for x, a in zip(xs, all_a, strict=True)], 1)
        return xs[0] @ torch.cat(all_a).to(xs[0].dtype).T

    def expand(
        self, low: Tensor, all_b: tuple[Tensor, ...], biases: tuple[Any, ...], outs: tuple[Tensor, ...]
    ) -> None:
        """Write the adapters' terms and the biases to `outs`."""
        for i, part in enumerate(low.split(self.ranks, 1)):
            out, b, scale = as_matrix(outs[i]), all_b[i].to(low.dtype), self.adapters[i].scale
            if biases[i] is None:
                out.addmm_(part, b.T, beta=0, alpha=scale)
            else:
                torch.addmm(biases[i], part, b.T, alpha=scale, out=out)

    def low_gradient(self, grads: tuple[Tensor, ...], all_b: tuple[Tensor, ...]) -> Tensor:
        """It includes the factor by which dropout scales."""
        grad_low = grads[0].new_empty(len(grads[0]), sum(self.ranks))
        for i, part in enumerate(grad_low.split(self.ranks, 1)):
            scale = self.adapters[i].scale / (1 - self.adapters[i].dropout)
            part.addmm_(grads[i], all_b[i].to(part.dtype), beta=0, alpha=scale)
        return grad_low

    def input_gradient(self, grad_low: Tensor, all_a: tuple[Tensor, ...], masks: tuple[Any, ...]) -> Tensor:
        if not self.has_dropout:
            return grad_low @ torch.cat(all_a).to(grad_low.dtype)
        grad_x = grad_low.new_zeros(len(grad_low), all_a[0].shape[1])
        for part, a, mask in zip(grad_low.split(self.ranks, 1), all_a, masks, strict=True):
            term = part @ a.to(part.dtype)
            grad_x.add_(term) if mask is None else grad_x.addcmul_(term, mask)
        return grad_x

    def adapter_gradients(self, xs: tuple[Tensor, ...], low: Tensor, grad_low: Tensor) -> Sequence[Any]:
        """Those of each `a` and `b`, from each masked input and output gradient. Frozen ones are not set."""
        found, lows, grad_lows = [], low.split(self.ranks, 1), grad_low.split(self.ranks, 1)
        for i, (a, b, _, scale, _) in enumerate(self.adapters):
            x, grad = xs[2 * i : 2 * i + 2]
            found.append(grad_lows[i].T @ x if a.requires_grad else None)
            found.append(
                low.new_empty(b.shape).addmm_(grad.T, lows[i], beta=0, alpha=scale)
                if b.requires_grad
                else None
            )
        return found
