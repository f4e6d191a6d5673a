"""Host side of the fused step: builds the tensor table and launches the multi-tensor kernels."""

import functools
import struct
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fusewright.optim.entry import ParamEntry
from fusewright.optim.kernels import (
    FIRST_CHUNK,
    adamw_clip_coef_kernel,
    adamw_grad_sumsq_kernel,
    adamw_increment_step_kernel,
    adamw_update_kernel,
)
from fusewright.optim.reference import log_beta
from fusewright.runtime import compat
from fusewright.runtime.allocation import allocator
from fusewright.runtime.launch import Launch
from fusewright.runtime.layout import cdiv

CHUNK, BLOCK, NUM_WARPS = 16_384, 2048, 8  # elements per program, and per loop iteration

_graph_sources: list[Tensor] = []  # pinned buffers that CUDA graphs copy from on every replay


class Plan:
    """Launches and buffers that are reused across steps, for tensors of these sizes and dtypes."""

    def __init__(
        self, numels: tuple[int, ...], dtypes: tuple[torch.dtype, ...], device: torch.device
    ) -> None:
        num_chunks = [cdiv(numel, CHUNK) for numel in numels]
        self.device, self.first_chunks = device, np.cumsum([0, *num_chunks[:-1]])
        self.chunk_to_tensor = _upload(np.repeat(np.arange(len(numels), dtype=np.int32), num_chunks), device)
        self.dtype_tags = tuple(torch.empty(1, dtype=dtype, device=device) for dtype in dtypes)
        self.grad_sumsq, self.update = (
            Launch(kernel, (sum(num_chunks),), device, CHUNK=CHUNK, BLOCK=BLOCK, num_warps=NUM_WARPS)
            for kernel in (adamw_grad_sumsq_kernel, adamw_update_kernel)
        )
        self.increment_step = Launch(
            adamw_increment_step_kernel, (cdiv(len(numels), 128),), device, num_tensors=len(numels), BLOCK=128
        )
        self.new_sumsq = allocator((sum(num_chunks),), torch.float32, device)
        self._cached_table: tuple[object, Any] = (None, None)

    def table(self, rows: list[tuple[int, ...]]) -> Tensor:
        """Uploads only on a change: the allocator usually gives gradients the same addresses again."""
        cached_rows, table = self._cached_table
        if rows != cached_rows:
            array = np.array(rows, dtype=np.int64)
            array[:, FIRST_CHUNK.value] = self.first_chunks
            table = _upload(array, self.device)
            self._cached_table = rows, table
        return table


@functools.lru_cache(64)
def _cached_plan(
    stream: int, numels: tuple[int, ...], dtypes: tuple[torch.dtype, ...], device: torch.device
) -> Plan:
    return Plan(numels, dtypes, device)


def _plan(numels: tuple[int, ...], dtypes: tuple[torch.dtype, ...], device: torch.device) -> Plan:
    if device.type != "cuda":
        return _cached_plan(0, numels, dtypes, device)
    if torch.cuda.is_current_stream_capturing():  # its uploads happen only when the graph is replayed
        return Plan(numels, dtypes, device)
    return _cached_plan(compat.current_raw_stream(device.index), numels, dtypes, device)


class Bucket:
    """The fused counterpart of `reference.Bucket`."""

    def __init__(self, entries: list[ParamEntry]) -> None:
        self.device = entries[0].param.device
        self.write_backs: list[tuple[Tensor, Tensor]] = []  # (original, contiguous copy) pairs
        self.keep_alive: list[Tensor] = []  # temporaries that the table points to
        groups = {id(entry.group): entry.group for entry in entries}
        hyperparams = {key: self._pack_hyperparams(group) for key, group in groups.items()}
        numels = tuple([entry.param.numel() for entry in entries])
        rows = [
            (
                *[tensor.data_ptr() for tensor in self._contiguous_tensors(entry)],
                numel,
                0,  # FIRST_CHUNK, which `Plan.table` fills in
                entry.param_index,
                *hyperparams[id(entry.group)],
            )
            for entry, numel in zip(entries, numels, strict=True)
        ]
        self.plan = _plan(numels, entries[0].dtypes(), self.device)
        self.table = self.plan.table(rows)

    def grad_sumsq(self) -> Tensor:
        sumsq = self.plan.new_sumsq()
        self.plan.grad_sumsq(self.table, self.plan.chunk_to_tensor, sumsq, self.plan.dtype_tags)
        return sumsq

    def update(self, clip_coef: Tensor) -> None:
        clip_coef = clip_coef.to(self.device, torch.float32)
        self.plan.update(self.table, self.plan.chunk_to_tensor, clip_coef, self.plan.dtype_tags)
        self.plan.increment_step(self.table, clip_coef)
        for original, copy in self.write_backs:
            original.copy_(copy)

    def _contiguous_tensors(self, entry: ParamEntry) -> tuple[Tensor, ...]:
        """Its tensors in the table's column order, as contiguous copies where the kernels need those."""
        param, grad, step = entry.param, entry.grad, entry.step
        exp_avg, exp_avg_sq = entry.exp_avg, entry.exp_avg_sq
        tensors = param, grad, exp_avg, exp_avg_sq, step
        for name, tensor in (("exp_avg", exp_avg), ("exp_avg_sq", exp_avg_sq), ("gradient", grad)):
            if tensor.shape != param.shape or tensor.device != self.device:
                found = f"{list(tensor.shape)} on {tensor.device}"
                raise ValueError(
                    f"AdamW: a parameter is {list(param.shape)} on {self.device}, but its {name} is {found}"
                )
        if (
            all([t.is_contiguous() for t in tensors])
            and step.device == self.device
            and step.dtype == torch.float32
        ):
            return tensors
        copies = (
            *[tensor.contiguous() for tensor in (param, grad, exp_avg, exp_avg_sq)],
            step.to(self.device, torch.float32),
        )
        self.write_backs += [
            (a, b) for a, b in zip(tensors, copies, strict=True) if a is not b and a is not grad
        ]
        self.keep_alive += copies
        return copies

    def _pack_hyperparams(self, group: dict[str, Any]) -> tuple[int, ...]:
        """A row's last columns. A device `lr` is passed by pointer, so that graph replays see it change."""
        lr, lr_ptr, (beta1, beta2) = group["lr"], 0, map(float, group["betas"])
        if isinstance(lr, Tensor) and lr.device == self.device:
            self.keep_alive.append(lr.float())
            lr, lr_ptr = 0, self.keep_alive[-1].data_ptr()
        values = (
            float(lr),
            group["weight_decay"],
            group["eps"],
            1 - beta1,
            beta2,
            1 - beta2,
            log_beta(beta1),
            log_beta(beta2),
        )
        return lr_ptr, *struct.unpack("4q", struct.pack("8f", *values))


def norm_and_clip_coef(
    sumsq: Tensor, max_norm: float, grad_scale: Tensor | None, found_inf: Tensor | None, skipped: Tensor
) -> tuple[Tensor, Tensor]:
    """The fused counterpart of `reference.norm_and_clip_coef`."""
    results = sumsq.new_empty(5)  # both results 16-byte aligned, as Triton specialises on that
    launch = _clip_coef_launch(
        len(sumsq), min(float(max_norm), 3e38), sumsq.device, grad_scale is None, found_inf is None
    )
    launch(sumsq, *[t if t is None else t.float() for t in (grad_scale, found_inf)], skipped, results)
    return results[0], results[4]


@functools.lru_cache(64)
def _clip_coef_launch(
    num_partials: int, max_norm: float, device: torch.device, no_grad_scale: bool, no_found_inf: bool
) -> Launch:
    """The two flags are only part of the cache key: a `Launch` must get None in the same places each time."""
    fixed = {"num_partials": num_partials, "max_norm": max_norm}
    return Launch(adamw_clip_coef_kernel, (1,), device, **fixed, BLOCK=8192, num_warps=16)


def _upload(array: np.ndarray, device: torch.device) -> Tensor:
    """An asynchronous host-to-device copy."""
    host = torch.from_numpy(array)
    if device.type == "cuda":
        host = host.pin_memory()
        if torch.cuda.is_current_stream_capturing():
            _graph_sources.append(host)
    return host.to(device, non_blocking=True)
