"""One optimizer step over any mix of dtypes, devices and shards: the global norm, then the updates."""

import functools
from collections import defaultdict
from types import ModuleType
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fusewright.optim import reference
from fusewright.optim.entry import ParamEntry
from fusewright.runtime.backend import uses_kernels


class _Sharding(NamedTuple):
    mesh: Any
    placements: tuple[Any, ...]


def clip_and_step(
    entries: list[ParamEntry],
    max_norm: float,
    grad_scale: Tensor | None,
    found_inf: Tensor | None,
    skipped: Tensor,
) -> Tensor:
    """Returns the gradient norm. `grad_scale` and `found_inf` are `GradScaler`'s.

    `skipped` is incremented if the step is skipped.
    """
    grouped: dict[tuple[Any, ...], list[ParamEntry]] = defaultdict(list)
    for entry in entries:
        sharding = None
        if hasattr(entry.param, "device_mesh"):
            entry, sharding = _local_shard(entry)
        grouped[sharding, entry.param.device, entry.dtypes()].append(entry)

    buckets: list[Any] = []
    partial_sums, norm_device = [], skipped.device
    norm_impl: ModuleType = reference
    for (sharding, device, dtypes), members in grouped.items():
        impl = _fused() if all(uses_kernels("AdamW", device, dtype) for dtype in dtypes) else reference
        if not buckets:  # the first bucket is the one on `norm_device`
            norm_impl = impl
        buckets.append(bucket := impl.Bucket(members))
        partial_sums.append(_all_reduce_shards(bucket.grad_sumsq(), sharding).to(norm_device))
    sumsq = partial_sums[0] if len(partial_sums) == 1 else torch.cat(partial_sums)
    if sumsq.dtype == torch.float64:
        norm_impl = reference
    grad_scale, found_inf = (None if t is None else t.to(norm_device) for t in (grad_scale, found_inf))
    norm, clip_coef = norm_impl.norm_and_clip_coef(sumsq, max_norm, grad_scale, found_inf, skipped)
    for bucket in buckets:
        bucket.update(clip_coef)
    torch.autograd.graph.increment_version([entry.param for entry in entries])
    return norm


@functools.cache
def _fused() -> ModuleType:
    from fusewright.optim import fused  # imports Triton

    return fused


def _local_shard(entry: ParamEntry) -> tuple[ParamEntry, _Sharding]:
    """The entry with each DTensor replaced by this rank's shard."""
    dtensors: Any = entry
    param, grad = dtensors.param, dtensors.grad
    if grad.placements != param.placements:
        grad = grad.redistribute(placements=param.placements)
    local = entry._replace(
        param=param.to_local(),
        grad=grad.to_local(),
        exp_avg=dtensors.exp_avg.to_local(),
        exp_avg_sq=dtensors.exp_avg_sq.to_local(),
    )
    return local, _Sharding(param.device_mesh, param.placements)


def _all_reduce_shards(sumsq: Tensor, sharding: _Sharding | None) -> Tensor:
    """Plain tensors and replicated DTensors are assumed to be equal on every rank, as under DDP."""
    if sharding is None:
        return sumsq
    total = sumsq.sum(0, keepdim=True)
    for axis, placement in enumerate(sharding.placements):
        if not placement.is_replicate():
            torch.distributed.all_reduce(total, group=sharding.mesh.get_group(axis))
    return total
