"""Matrices that were quantised with act-order, whose groups lie scattered over their rows.

They are packed with their columns sorted by group, so their input must come in that order too. For a
down projection that is free: the rows of gate and up are permuted to match. The others gather their input in
every step, and the matrices of one launch must share one order.
"""

import warnings
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from fusewright.llm.loader import memory
from fusewright.llm.loader.checkpoint import LazyQuantized
from fusewright.llm.loader.checks import checked
from fusewright.llm.models.build import Orders, Slot

# The roles whose input can be gathered, and which of a layer's inputs that is.
_INPUTS = {
    **dict.fromkeys(("q", "k", "v", "delta_qkv", "delta_z", "delta_b", "delta_a", "conv_in"), "mixer"),
    **dict.fromkeys(("gate", "up"), "mlp"),
    **{role: role for role in ("out", "delta_out", "conv_out", "down", "lm_head", "fc")},
    **{role: role for role in ("per_layer_projection", "per_layer_gate", "per_layer_down")},
}


def keep_packed(tensors: dict[str, Any], slots: Mapping[str, Slot]) -> Orders:
    """Replace matrices by their sorted forms, where they can be run so, and say what to gather for them."""
    groups, orders = defaultdict[tuple[str, int], list[str]](list), dict[tuple[str, int], Tensor]()
    for name, slot in slots.items():
        if slot.role in _INPUTS and slot.suffix == ".weight":
            groups[_INPUTS[slot.role], slot.layer].append(name)
    for (kind, layer), names in groups.items():
        matrices = {name: checked(tensors, name, slots[name].shape) for name in names}
        if (order := _shared_order([m for m in matrices.values() if isinstance(m, LazyQuantized)])) is None:
            continue
        for name, matrix in matrices.items():
            tensors[name] = matrix[:, order] if isinstance(matrix, Tensor) else replace(matrix, order=None)
        if kind != "down":
            orders |= {(slots[name].role, layer): order for name in names}
            continue
        for weight in groups["mlp", layer]:
            for name in {weight, weight.removesuffix("weight") + "bias"} & slots.keys():
                tensors[name] = checked(tensors, name, slots[name].shape)[order]
    return orders


def widen_rest(tensors: dict[str, Any], reason: str) -> bool:
    """Dequantise the act-order matrices that are not yet sorted, and return whether there were any."""
    rest = {name: t for name, t in tensors.items() if isinstance(t, LazyQuantized) and t.order is not None}
    if rest:
        cpu, size = torch.device("cpu"), sum(2 * t.shape[0] * t.shape[1] for t in rest.values())
        memory.require(size, cpu, "the widened weights")
        warnings.warn(
            f"{len(rest)} act-order matrices, such as {next(iter(rest))}, are widened to 16 bits"
            f" ({size / 2**20:,.1f} MiB), since {reason}; quantize= packs them again",
            stacklevel=5,
        )
        for name, t in rest.items():
            tensors[name] = t.widen(
                cpu, torch.float16 if t.format.scale_type == "float16" else torch.bfloat16
            )
    return bool(rest)


def _shared_order(matrices: list[LazyQuantized]) -> Tensor | None:
    first = matrices[0].order if matrices else None
    if first is None or not all(m.order is not None and torch.equal(m.order, first) for m in matrices):
        return None
    return first
