"""A file's tensors, under transformers' names and in its layout."""

import math
import warnings
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fusewright.llm.loader import mapped
from fusewright.llm.loader.checkpoint import LazyQuantized, LazyStack
from fusewright.llm.loader.gguf import blocks
from fusewright.llm.models.build import EXPERT_ROLES, Slot, shared_kv_modules, weight_slots
from fusewright.llm.models.family import Family, Restore
from fusewright.llm.models.spec import ModelSpec
from fusewright.ops.quantized_linear.format import BLOCK_SIZE, Layout

FLOAT_TYPES = {"F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}


class Stored(NamedTuple):
    """A memory-mapped tensor. If it is quantised, `data` has a row of bytes for each of its rows."""

    ggml_type: str
    shape: tuple[int, ...]
    data: Tensor

    @staticmethod
    def of(file: str, tensor: Any) -> "Stored":
        ggml_type, shape = tensor.tensor_type.name, tuple(map(int, tensor.shape[::-1]))
        if ggml_type not in FLOAT_TYPES and (ggml_type not in blocks.QUANT_TYPES or len(shape) < 2):
            known = ", ".join([*FLOAT_TYPES, *blocks.QUANT_TYPES])
            raise ValueError(
                f"{file}: tensor {tensor.name} has the unsupported type {ggml_type}; supported are {known}"
            )
        data = mapped.as_tensor(tensor.data)
        return Stored(ggml_type, shape, data.view(FLOAT_TYPES.get(ggml_type, torch.uint8)))


def state_dict(
    file: str, family: Family, spec: ModelSpec, tensors: Mapping[str, Stored], num_blocks: int
) -> dict[str, Any]:
    """Tensors that the spec has no use for keep their names. The blocks after its layers are left out."""
    stacked: dict[str, dict[str, Slot]] = defaultdict(dict)
    for name, slot in weight_slots(spec, family.names).items():
        fused = slot.name(family.gguf.fused_names)
        stacked[fused if fused in tensors else slot.name(family.gguf.names)][name] = slot
    mtp_blocks = (f"blk.{i}." for i in range(len(spec.layers), num_blocks))
    ignored, state = (*shared_kv_modules(spec, family.gguf.names), *mtp_blocks), {}
    for stored_name, stored in tensors.items():
        if slots := stacked.get(stored_name):
            label = f"{file}: tensor {stored_name}"
            parts = _split(label, stored, list(slots.values()))
            for (name, slot), part in zip(slots.items(), parts, strict=True):
                restore = family.gguf.restore(slot.role, spec.all_layers[slot.layer].mixer)
                state[name] = _experts(part) if slot.role in EXPERT_ROLES else _restored(label, part, restore)
        elif not stored_name.startswith(ignored):
            state[stored_name] = stored.data
    _warn_of_widening(file, [tensors[name] for name in stacked if name in tensors])
    return state


def mtp_state_dict(
    file: str, family: Family, spec: ModelSpec, tensors: Mapping[str, Stored]
) -> dict[str, Any]:
    """The first block after the model's layers."""
    index = len(spec.layers)
    block = {name: stored for name, stored in tensors.items() if name.startswith(f"blk.{index}.")}
    return state_dict(file, family, replace(spec, has_mtp=True), block, index + 1) if block else {}


def _warn_of_widening(file: str, tensors: list[Stored]) -> None:
    if widened := [tensor for tensor in tensors if tensor.ggml_type in blocks.WIDENED_TYPES]:
        types = ", ".join(sorted({tensor.ggml_type for tensor in widened}))
        before = sum(tensor.data.nbytes for tensor in widened)
        after = sum(
            4 * math.prod(rows) * Layout.of(blocks.format_of(ggml_type, None), columns).words
            for ggml_type, (*rows, columns), _ in widened
        )
        warnings.warn(
            f"{file}: its {types} tensors are converted to a wider format. No value changes, but they grow"
            f" by {after / before - 1:.0%}, from {before / 2**20:,.1f} to {after / 2**20:,.1f} MiB",
            stacklevel=2,
        )


def _split(label: str, stored: Stored, slots: list[Slot]) -> list[Stored]:
    """Into the slots' rows and shapes. The file may leave out axes of size 1."""
    axis, role = int(slots[0].role in EXPERT_ROLES), slots[0].role
    rows, expected = [slot.shape[axis] for slot in slots], list(slots[0].shape)
    expected[axis] = sum(rows)
    if _squeezed(stored.shape) != _squeezed(expected):
        raise ValueError(f"{label} must have shape {_squeezed(expected) or [1]}, got {list(stored.shape)}")
    if stored.ggml_type not in FLOAT_TYPES and (role == "conv" or slots[0].suffix != ".weight"):
        raise ValueError(f"{label} is not a matrix, so it must not be quantised, but is {stored.ggml_type}")
    whole = stored.data.view(*expected[:-1], -1)
    return [
        Stored(stored.ggml_type, slot.shape, data)
        for slot, data in zip(slots, whole.split(rows, axis), strict=True)
    ]


def _squeezed(shape: Sequence[int]) -> list[int]:
    return [size for size in shape if size != 1]


def _experts(stored: Stored) -> Any:
    """Their matrices or their biases."""
    ggml_type, shape, data = stored
    if ggml_type in FLOAT_TYPES:
        return LazyStack(data, data.dtype) if len(shape) == 3 else data
    return LazyQuantized(
        shape,
        blocks.format_of(ggml_type, None),
        lambda device: blocks.repack(ggml_type, data.flatten(0, 1), shape[2], device),
    )


def _restored(label: str, stored: Stored, restore: Restore) -> Any:
    ggml_type, shape, data = stored
    if ggml_type in FLOAT_TYPES:
        data = data if restore.rows is None else data[restore.rows]
        data = data if restore.columns is None else data[:, restore.columns]
        return (data if restore.values is None else restore.values(data)).reshape(shape)
    block_order = None
    if restore.columns is not None:
        block_order = restore.columns[::BLOCK_SIZE] // BLOCK_SIZE
        whole_blocks = block_order[:, None] * BLOCK_SIZE + torch.arange(BLOCK_SIZE)
        if not torch.equal(whole_blocks.flatten(), restore.columns):
            raise ValueError(
                f"{label} is quantised, so its heads must have a multiple of {BLOCK_SIZE} channels"
            )
    pack = partial(blocks.repack, ggml_type, data, shape[1], row_order=restore.rows, block_order=block_order)
    return LazyQuantized(shape, blocks.format_of(ggml_type, block_order), pack)
