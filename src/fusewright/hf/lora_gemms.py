"""The GEMMs of frozen linear layers that share an input, each with or without a LoRA adapter.

    low = dropout(x) @ a.T
    out = x @ weight.T + bias + scale * low @ b.T

The adapters' terms are written first, and the base GEMMs accumulate onto them, so the sum takes no pass of
its own. Everything is multiplied in the dtype of `x`. Nothing here is recorded by autograd.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from fusewright.hf.lora_products import Adapter, Metadata, TorchProducts
from fusewright.runtime.allocation import allocator
from fusewright.runtime.backend import requested_backend, uses_kernels

MAX_KERNEL_RANK = 64  # at which the kernels are level with cuBLAS on an H100


class Projection(NamedTuple):
    weight: Tensor
    bias: Tensor | None
    a: Any = None  # [rank, in_features], or None without an adapter
    b: Any = None  # [out_features, rank]
    scale: float = 1.0
    dropout: float = 0.0


def reference(x: Tensor, layer: Projection, mask: Tensor | None) -> Tensor:
    out = F.linear(x, layer.weight.to(x.dtype), layer.bias)
    if layer.a is None:
        return out
    dropped = x if mask is None else x * mask.view_as(x) / (1 - layer.dropout)
    return out + layer.scale * F.linear(F.linear(dropped, layer.a.to(x.dtype)), layer.b.to(x.dtype))


class Group:
    """Layers that share an input, in one call of the model. It holds no activation.

    An autograd node keeps it in place of saving the frozen weights, which offloading would copy.
    """

    def __init__(self, shape: Sequence[int], like: Tensor, layers: Sequence[Projection]) -> None:
        """The input has `shape`, and the dtype and device of `like`."""
        described = [
            (weight.shape[0], _describe(a), _describe(b), _describe(bias), scale, dropout)
            for weight, bias, a, b, scale, dropout in layers
        ]
        plan = _plan(requested_backend(), shape, like.dtype, like.device, *described)
        self.layers, (self.new_outs, self.indices, self.products) = layers, plan

    def forward(self, rows: Tensor) -> tuple[list[Tensor], list[Any]]:
        """The outputs, and what to save."""
        outs, saved = self.start(rows)
        self.finish(outs, rows)
        return outs, saved

    def start(self, rows: Tensor) -> tuple[list[Tensor], list[Any]]:
        """The outputs without their base products, and what to save: `low`, each mask, `a` and `b`."""
        outs = [new() for new in self.new_outs]
        for out, layer in zip(outs, self.layers, strict=True):
            if layer.a is None and layer.bias is not None:
                out.copy_(layer.bias)
        if not self.products:
            return outs, [None]
        _, biases, all_a, all_b, _, dropouts = zip(*self.adapted(self.layers), strict=True)
        xs, masks = (rows,) * len(all_a), (None,) * len(all_a)
        if any(dropouts):  # as in PEFT, each adapter has a mask of its own
            dropped = [torch.native_dropout(rows, p, True) if p else (rows, None) for p in dropouts]
            xs, masks = zip(*dropped, strict=True)
        low = self.products.shrink(xs, all_a)
        self.products.expand(low, all_b, biases, self.adapted(outs))
        return outs, [low, *masks, *all_a, *all_b]

    def finish(self, outs: Sequence[Tensor], rows: Tensor) -> None:
        """Add the base products to what `start` returned."""
        for out, layer in zip(outs, self.layers, strict=True):
            is_written = layer.a is not None or layer.bias is not None
            as_rows(out).addmm_(rows, _cast(layer.weight, rows).t(), beta=int(is_written))

    def adapted(self, items: Sequence[Any]) -> tuple[Any, ...]:
        """Of one item for each layer, those of the layers that have an adapter."""
        return tuple(items if len(items) == len(self.indices) else [items[i] for i in self.indices])

    def references(self, x: Tensor, layers: Sequence[Projection], saved: Sequence[Any]) -> list[Tensor]:
        """The outputs again, as autograd can differentiate them. `layers` stand in for the group's own."""
        masks = dict(zip(self.indices, saved[1:], strict=False))
        return [reference(x, layer, masks.get(i)) for i, layer in enumerate(layers)]


def _describe(x: Tensor | None) -> tuple[Any, ...] | None:
    return None if x is None else (x.shape, x.dtype, x.device, x.requires_grad)


@functools.lru_cache(4096)
def _plan(
    backend: str, shape: Sequence[int], dtype: torch.dtype, device: torch.device, *described: Any
) -> tuple[list[Callable[[], Tensor]], list[int], Any]:
    """An allocator for each output, the indices of the layers that have an adapter, and their products."""
    new_outs = [allocator((*shape[:-1], width), dtype, device) for width, *_ in described]
    adapters = {
        i: Adapter(Metadata(*a), Metadata(*b), bias and Metadata(*bias), scale, dropout)
        for i, (_, a, b, bias, scale, dropout) in enumerate(described)
        if a is not None
    }
    if not adapters:
        return new_outs, [], None
    return new_outs, [*adapters], _products(torch.Size(shape), dtype, device, [*adapters.values()])


def _products(
    shape: torch.Size, dtype: torch.dtype, device: torch.device, adapters: Sequence[Adapter]
) -> Any:
    """A `TorchProducts` or a `TritonProducts`."""

    def fits(a: Metadata, b: Metadata, bias: Metadata | None, *_: float) -> bool:
        """A mismatch is left for PyTorch to report."""
        matches = a.shape == (b.shape[1], shape[-1]) and a.device == b.device == device
        matches &= bias is None or (bias.shape, bias.device) == (b.shape[:1], device)
        return matches and a.shape[0] <= MAX_KERNEL_RANK and a.dtype == b.dtype == adapters[0].a.dtype

    if dtype.itemsize != 2 or not uses_kernels("LoRA", device, dtype) or not all(fits(*a) for a in adapters):
        return TorchProducts(adapters)
    from fusewright.hf.lora_kernels import TritonProducts

    return TritonProducts(shape, dtype, device, adapters)


def as_rows(x: Tensor) -> Tensor:
    """`x[..., width]` as a contiguous matrix."""
    if x.ndim == 2:
        return x.contiguous()
    return x.contiguous().flatten(0, -2) if x.ndim > 2 else x[None].contiguous()


def _cast(weight: Tensor, like: Tensor) -> Tensor:
    return weight if weight.dtype == like.dtype else weight.to(like.dtype)


class Backward:
    """The backward pass, in two steps, because the MLP recomputes the input only after the first."""

    def __init__(self, group: Group, grads: Sequence[Tensor], saved: Sequence[Any]) -> None:
        """`grads` are contiguous matrices."""
        self.group, self.grads, n = group, grads, len(group.indices)
        self.low, self.masks, self.all_a = saved[0], tuple(saved[1 : n + 1]), tuple(saved[n + 1 : 2 * n + 1])
        if group.products:
            self.adapted_grads = group.adapted(grads)
            self.grad_low = group.products.low_gradient(self.adapted_grads, tuple(saved[2 * n + 1 :]))

    def input_gradient(self) -> Tensor:
        grad_x: Any = None
        if products := self.group.products:
            grad_x = products.input_gradient(self.grad_low, self.all_a, self.masks)
        for grad, layer in zip(self.grads, self.group.layers, strict=True):
            weight = _cast(layer.weight, grad)
            grad_x = grad @ weight if grad_x is None else grad_x.addmm_(grad, weight)
        return grad_x

    def input_gradient_factors(self) -> tuple[Tensor, Tensor | None]:
        """For one layer: two matrices whose product is `input_gradient()`, or else that and None.

        Joining [grad | grad_low] and [weight; a] copies the weight, which pays from 2 × out_features tokens.
        """
        (grad,), (layer,) = self.grads, self.group.layers
        if layer.a is None:
            return grad, _cast(layer.weight, grad)
        if layer.dropout or grad.shape[0] < 2 * grad.shape[1]:
            return self.input_gradient(), None
        rank = len(a := self.all_a[0])
        padding = -rank % 64  # so that rows stay aligned to 128 bytes
        left = torch.cat([grad, F.pad(self.grad_low[:, :rank], (0, padding))], 1)
        return left, torch.cat([_cast(layer.weight, grad), F.pad(_cast(a, grad), (0, 0, 0, padding))])

    def parameter_gradients(self, rows: Tensor, needs: Sequence[bool]) -> list[Tensor | None]:
        """Those of each layer's bias, `a` and `b`. `rows` is the input, which only a trained `a` needs."""
        found: list[Tensor | None] = [None] * len(needs)
        for i, grad in enumerate(self.grads):
            if needs[3 * i]:
                found[3 * i] = grad.sum(0)
        if products := self.group.products:
            operands: list[Tensor] = []
            for i, mask, grad in zip(self.group.indices, self.masks, self.adapted_grads, strict=True):
                operands += [grad if not needs[3 * i + 1] else rows if mask is None else rows * mask, grad]
            gradients = iter(products.adapter_gradients(tuple(operands), self.low, self.grad_low))
            for i in self.group.indices:
                found[3 * i + 1 : 3 * i + 3] = next(gradients), next(gradients)
        return [grad if need else None for grad, need in zip(found, needs, strict=True)]
