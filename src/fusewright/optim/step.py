"""One step over any mix of dtypes, devices and shards: a norm of everything, and then the updates."""

import functools
import importlib
from collections import defaultdict
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fusewright.optim import reference
from fusewright.runtime.backend import uses_kernels


class Entry(NamedTuple):
    param: Tensor
    grad: Tensor
    exp_avg: Tensor
    exp_avg_sq: Tensor
    step: Tensor
    number: int  # its place among all the parameters, which seeds its rounding
    group: dict[str, Any]


def take_step(
    entries: list[Entry], max_norm: float, scale: Tensor | None, overflowed: Tensor | None, skipped: Tensor
) -> Tensor:
    """Returns the norm. The gradients are `scale` times too large; `skipped` counts the steps not taken."""
    alike: dict[tuple[Any, ...], list[Entry]] = defaultdict(list)
    for entry in entries:
        sharding = None
        if hasattr(entry.param, "device_mesh"):
            entry, sharding = _local(entry)
        kinds = entry.param.dtype, entry.grad.dtype, entry.exp_avg.dtype, entry.exp_avg_sq.dtype
        alike[sharding, entry.param.device, kinds].append(entry)

    buckets, squares, home, path = [], [], skipped.device, reference
    for (sharding, device, kinds), members in alike.items():
        fused = all(uses_kernels("AdamW", device, dtype) for dtype in kinds)
        own: Any = _fused() if fused else reference
        buckets.append(own.Bucket(members))
        squares.append(_over_all_shards(buckets[-1].squares(), sharding).to(home))
        path = own if len(buckets) == 1 else path
    together = squares[0] if len(squares) == 1 else torch.cat(squares)
    judge = reference.judge if together.dtype == torch.float64 else path.judge
    scale, overflowed = (None if tensor is None else tensor.to(home) for tensor in (scale, overflowed))
    norm, factor = judge(together, max_norm, scale, overflowed, skipped)
    for bucket in buckets:
        bucket.update(factor)
    torch.autograd.graph.increment_version([entry.param for entry in entries])
    return norm


@functools.cache
def _fused() -> Any:
    return importlib.import_module("fusewright.optim.fused")  # which imports Triton


def _local(entry: Entry) -> tuple[Entry, tuple[Any, ...]]:
    """This rank's share of a DTensor, and how that is spread."""
    param, grad, *moments = tensors = list[Any](entry[:4])
    if grad.placements != param.placements:
        tensors = [param, grad.redistribute(placements=param.placements), *moments]
    return Entry._make((*[t.to_local() for t in tensors], *entry[4:])), (param.device_mesh, param.placements)


def _over_all_shards(squares: Tensor, sharding: tuple[Any, ...] | None) -> Tensor:
    """Plain tensors, and replicas, are taken to be the same on every rank, as under DDP."""
    if sharding is None:
        return squares
    total, (mesh, placements) = squares.sum(0, keepdim=True), sharding
    for axis, placement in enumerate(placements):
        if not placement.is_replicate():
            torch.distributed.all_reduce(total, group=mesh.get_group(axis))
    return total
