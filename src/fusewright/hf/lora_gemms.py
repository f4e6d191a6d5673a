"""The GEMMs of frozen linear layers that share an input, each with or without a LoRA adapter.

    low = dropout(x) @ a.T
    out = x @ weight.T + bias + scale * low @ b.T

Without dropout, one GEMM gives every adapter's `low`. The adapter's term is written first, and the base
GEMM accumulates onto it, so the sum takes no pass of its own. Everything runs in the dtype of `x`, to which
the small matrices are cast. Nothing here is recorded by autograd.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from fusewright.ops.common.linear import as_matrix


class Projection(NamedTuple):
    weight: Tensor
    bias: Tensor | None
    a: Any = None  # [rank, in_features], or None without an adapter
    b: Any = None  # [out_features, rank]
    scale: float = 1.0
    dropout: float = 0.0


class Saved(NamedTuple):
    """What the backward pass needs of one layer. All are None without an adapter."""

    low: Any = None
    b: Any = None
    mask: Any = None  # of dropout


def reference(x: Tensor, layer: Projection, mask: Tensor | None) -> Tensor:
    out = F.linear(x, layer.weight.to(x.dtype), layer.bias)
    if layer.a is None:
        return out
    dropped = x if mask is None else x * mask.view_as(x) / (1 - layer.dropout)
    return out + layer.scale * F.linear(F.linear(dropped, layer.a.to(x.dtype)), layer.b.to(x.dtype))


def start(x: Tensor, layers: Sequence[Projection]) -> tuple[list[Tensor], Any, list[Saved]]:
    """The outputs without their base products, every `a` in one matrix, and what else to save."""
    rows, outs, saved = as_matrix(x), [], []
    adapted = [layer for layer in layers if layer.a is not None]
    stacked_a, lows = None, []
    if adapted:
        stacked_a = (torch.cat([layer.a for layer in adapted]) if adapted[1:] else adapted[0].a).to(x.dtype)
        lows = _project_down(rows, stacked_a, adapted)
    for layer in layers:
        outs.append(out := x.new_empty((*x.shape[:-1], layer.weight.shape[0])))
        if layer.a is None:
            saved.append(Saved())
            if layer.bias is not None:
                out.copy_(layer.bias)
            continue
        (low, mask), b = lows.pop(0), layer.b.to(x.dtype)
        saved.append(Saved(low, b, mask))
        if layer.bias is None:
            as_matrix(out).addmm_(low, b.T, beta=0, alpha=layer.scale)
        else:
            torch.addmm(layer.bias, low, b.T, alpha=layer.scale, out=as_matrix(out))
    return outs, stacked_a, saved


def finish(outs: Sequence[Tensor], x: Tensor, layers: Sequence[Projection]) -> None:
    """Add the base products to what `start` returned."""
    rows = as_matrix(x)
    for out, layer in zip(outs, layers, strict=True):
        is_written = layer.a is not None or layer.bias is not None
        as_matrix(out).addmm_(rows, layer.weight.to(x.dtype).T, beta=int(is_written))


def _project_down(x: Tensor, stacked_a: Tensor, adapted: Sequence[Projection]) -> list[tuple[Tensor, Any]]:
    """Each adapter's `low` and mask. As in PEFT, each has a mask of its own."""
    if not any(layer.dropout for layer in adapted):
        return [(low, None) for low in _split(x @ stacked_a.T, adapted, 1)]
    found = []
    for layer, a in zip(adapted, _split(stacked_a, adapted, 0), strict=True):
        dropped, mask = torch.native_dropout(x, layer.dropout, True) if layer.dropout else (x, None)
        found.append((dropped @ a.T, mask))
    return found


def _split(stacked: Tensor, adapted: Sequence[Projection], dim: int) -> Sequence[Tensor]:
    if len(adapted) == 1:
        return (stacked,)
    return stacked.split_with_sizes([layer.a.shape[0] for layer in adapted], dim)


class Backward:
    """The backward pass, in two steps, because the MLP recomputes the input only after the first."""

    def __init__(
        self, grads: Sequence[Tensor], layers: Sequence[Projection], stacked_a: Any, saved: Sequence[Saved]
    ) -> None:
        self.grads, self.layers, self.stacked_a = [as_matrix(grad) for grad in grads], layers, stacked_a
        self.saved, self.adapted = saved, [i for i, layer in enumerate(layers) if layer.a is not None]
        self.has_dropout = any(layers[i].dropout for i in self.adapted)
        if self.adapted:
            self.grad_low = grads[0].new_empty((self.grads[0].shape[0], stacked_a.shape[0]))
            for i, grad_low in self._parts(self.grad_low, 1):
                scale = layers[i].scale / (1 - layers[i].dropout)
                grad_low.addmm_(self.grads[i], saved[i].b, beta=0, alpha=scale)

    def _parts(self, stacked: Tensor, dim: int) -> list[tuple[int, Tensor]]:
        parts = _split(stacked, [self.layers[i] for i in self.adapted], dim)
        return list(zip(self.adapted, parts, strict=True))

    def input_gradient(self) -> Tensor:
        shares_low = self.adapted and not self.has_dropout
        grad_x = self.grad_low @ self.stacked_a if shares_low else None
        for grad, layer in zip(self.grads, self.layers, strict=True):
            weight = layer.weight.to(grad.dtype)
            grad_x = grad @ weight if grad_x is None else grad_x.addmm_(grad, weight)
        assert grad_x is not None
        if self.has_dropout:
            pairs = zip(self._parts(self.grad_low, 1), self._parts(self.stacked_a, 0), strict=True)
            for (i, grad_low), (_, a) in pairs:
                if (mask := self.saved[i].mask) is None:
                    grad_x.addmm_(grad_low, a)
                else:
                    grad_x.addcmul_(grad_low @ a, mask)
        return grad_x

    def input_gradient_factors(self) -> tuple[Tensor, Tensor | None]:
        """For one layer: two matrices whose product is `input_gradient()`, or else that and None.

        Joining [grad | grad_low] and [weight; a] copies the weight, which pays from 2 × out_features tokens.
        """
        (grad,), (layer,) = self.grads, self.layers
        if not self.adapted:
            return grad, layer.weight.to(grad.dtype)
        if self.has_dropout or grad.shape[0] < 2 * grad.shape[1]:
            return self.input_gradient(), None
        padding = -len(self.stacked_a) % 64  # so that rows stay aligned to 128 bytes
        left = torch.cat([grad, F.pad(self.grad_low, (0, padding))], 1)
        return left, torch.cat([layer.weight.to(grad.dtype), F.pad(self.stacked_a, (0, 0, 0, padding))])

    def parameter_gradients(self, x: Tensor, needs: Sequence[bool]) -> list[Tensor | None]:
        """Those of each layer's bias, `a` and `b`, in the dtype of the matrix `x`. Autograd widens them."""
        found: list[Tensor | None] = [None] * len(needs)
        if self.has_dropout:
            for i, grad_low in self._parts(self.grad_low, 1):
                if needs[3 * i + 1]:
                    mask = self.saved[i].mask
                    found[3 * i + 1] = grad_low.T @ (x if mask is None else x * mask)
        elif any(needs[1::3]):
            for i, grad_a in self._parts(self.grad_low.T @ x, 0):
                found[3 * i + 1] = grad_a
        for i, (grad, layer, (low, b, _)) in enumerate(zip(self.grads, self.layers, self.saved, strict=True)):
            if needs[3 * i]:
                found[3 * i] = grad.sum(0)
            if needs[3 * i + 2]:
                found[3 * i + 2] = b.new_empty(b.shape).addmm_(grad.T, low, beta=0, alpha=layer.scale)
        return found
