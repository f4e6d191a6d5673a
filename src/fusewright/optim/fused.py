"""The host's side of the fused step: the table of tensors, and the launches over it."""

import functools
import struct
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fusewright.optim.kernels import (
    FIRST_PIECE,
    adamw_advance_kernel,
    adamw_judge_kernel,
    adamw_squares_kernel,
    adamw_update_kernel,
)
from fusewright.optim.reference import log
from fusewright.optim.step import Entry
from fusewright.runtime import compat
from fusewright.runtime.allocation import allocator
from fusewright.runtime.launch import Launch
from fusewright.runtime.layout import cdiv

PIECE, BLOCK, WARPS = 16_384, 2048, 8  # elements that a block takes in all, and at a time

_captured: list[Tensor] = []  # what CUDA graphs copy their tables from


class Plan:
    """What stays the same from step to step, for tensors of these sizes and dtypes."""

    def __init__(self, counts: tuple[int, ...], kinds: tuple[torch.dtype, ...], device: torch.device) -> None:
        pieces = [cdiv(count, PIECE) for count in counts]
        self.device, self.starts = device, np.cumsum([0, *pieces[:-1]])
        self.owners = _uploaded(np.repeat(np.arange(len(counts), dtype=np.int32), pieces), device)
        self.like = tuple(torch.empty(1, dtype=kind, device=device) for kind in kinds)
        self.squares, self.update = (
            Launch(kernel, (sum(pieces),), device, PIECE=PIECE, BLOCK=BLOCK, num_warps=WARPS)
            for kernel in (adamw_squares_kernel, adamw_update_kernel)
        )
        self.advance = Launch(
            adamw_advance_kernel, (cdiv(len(counts), 128),), device, rows=len(counts), BLOCK=128
        )
        self.new_squares = allocator((sum(pieces),), torch.float32, device)
        self._latest: tuple[object, Any] = (None, None)

    def table(self, rows: list[tuple[int, ...]]) -> Tensor:
        """Uploaded only if it has changed. Gradients tend to come back to the same addresses."""
        known, table = self._latest
        if rows != known:
            array = np.array(rows, dtype=np.int64)
            array[:, FIRST_PIECE.value] = self.starts
            table = _uploaded(array, self.device)
            self._latest = rows, table
        return table


@functools.lru_cache(64)
def _plan_on(stream: int, *args: Any) -> Plan:
    return Plan(*args)


def _plan(counts: tuple[int, ...], kinds: tuple[torch.dtype, ...], device: torch.device) -> Plan:
    if device.type != "cuda":
        return _plan_on(0, counts, kinds, device)
    if torch.cuda.is_current_stream_capturing():  # its uploads happen only when the graph is replayed
        return Plan(counts, kinds, device)
    return _plan_on(compat.current_raw_stream(device.index), counts, kinds, device)


class Bucket:
    """As `reference.Bucket`."""

    def __init__(self, entries: list[Entry]) -> None:
        self.device = entries[0].param.device
        self.stand_ins: list[tuple[Tensor, Tensor]] = []  # for tensors that are laid out awkwardly
        self.kept: list[Tensor] = []
        groups = {id(entry.group): entry.group for entry in entries}
        options = {key: self._options(group) for key, group in groups.items()}
        counts = tuple([entry.param.numel() for entry in entries])
        rows = [
            (
                *[tensor.data_ptr() for tensor in self._flat(entry)],
                count,
                0,
                entry.number,
                *options[id(entry.group)],
            )
            for entry, count in zip(entries, counts, strict=True)
        ]
        self.plan = _plan(counts, tuple([tensor.dtype for tensor in entries[0][:4]]), self.device)
        self.table = self.plan.table(rows)

    def squares(self) -> Tensor:
        squares = self.plan.new_squares()
        self.plan.squares(self.table, self.plan.owners, squares, self.plan.like)
        return squares

    def update(self, factor: Tensor) -> None:
        factor = factor.to(self.device, torch.float32)
        self.plan.update(self.table, self.plan.owners, factor, self.plan.like)
        self.plan.advance(self.table, factor)
        for real, stand_in in self.stand_ins:
            real.copy_(stand_in)

    def _flat(self, entry: Entry) -> tuple[Tensor, ...]:
        """Its five tensors, or stand-ins, such that the first four have their elements in the same order."""
        param, grad, first, second, step = tensors = entry[:5]
        for name, tensor in (("exp_avg", first), ("exp_avg_sq", second), ("gradient", grad)):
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
        flat = (*[tensor.contiguous() for tensor in tensors[:4]], step.to(self.device, torch.float32))
        self.stand_ins += [(a, b) for a, b in zip(tensors, flat, strict=True) if a is not b and a is not grad]
        self.kept += flat
        return flat

    def _options(self, group: dict[str, Any]) -> tuple[int, ...]:
        """The end of a row. A learning rate on the device is read there, so that graphs can follow it."""
        lr, address, (beta1, beta2) = group["lr"], 0, map(float, group["betas"])
        if isinstance(lr, Tensor) and lr.device == self.device:
            self.kept.append(lr.float())
            lr, address = 0, self.kept[-1].data_ptr()
        numbers = (
            float(lr),
            group["weight_decay"],
            group["eps"],
            1 - beta1,
            beta2,
            1 - beta2,
            log(beta1),
            log(beta2),
        )
        return address, *struct.unpack("4q", struct.pack("8f", *numbers))


def judge(
    squares: Tensor, max_norm: float, scale: Tensor | None, overflowed: Tensor | None, skipped: Tensor
) -> tuple[Tensor, Tensor]:
    """As `reference.judge`."""
    results = squares.new_empty(5)  # with the two 16 bytes apart, as Triton likes its addresses
    launch = _judging(
        len(squares), min(float(max_norm), 3e38), squares.device, scale is None, overflowed is None
    )
    launch(squares, *[t if t is None else t.float() for t in (scale, overflowed)], skipped, results)
    return results[0], results[4]


@functools.lru_cache(64)
def _judging(count: int, max_norm: float, device: torch.device, *_: bool) -> Launch:
    return Launch(adamw_judge_kernel, (1,), device, count=count, max_norm=max_norm, BLOCK=8192, num_warps=16)


def _uploaded(array: np.ndarray, device: torch.device) -> Tensor:
    """Without waiting for the GPU."""
    host = torch.from_numpy(array)
    if device.type == "cuda":
        host = host.pin_memory()
        if torch.cuda.is_current_stream_capturing():
            _captured.append(host)
    return host.to(device, non_blocking=True)
