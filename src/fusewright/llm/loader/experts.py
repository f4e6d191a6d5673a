"""A layer's experts, from the layouts that checkpoints have to one stack for each projection.

| layout | tensors under `experts.` |
|---|---|
| per expert | `0.gate_proj.weight`, `0.up_proj.weight`, `0.down_proj.weight`, `1.gate_proj.weight`, ... |
| stacked | `gate_up_proj`, which is `[experts, 2 × intermediate, hidden]`, and `down_proj` |
| gpt-oss's | the same but transposed, with gate and up in alternate rows, and with `_bias` for each |

Only biases are read here. Quantised stacks arrive as one `gate_up_proj` and `down_proj` for each expert.
"""

import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from fusewright.llm.loader.checkpoint import LazyQuantized, LazyStack
from fusewright.llm.loader.checks import checked
from fusewright.llm.models.build import EXPERT_ROLES, Slot
from fusewright.ops.quantized_linear import QuantizedWeight


def stack_experts(tensors: dict[str, Any], slots: Mapping[str, Slot], *, interleaved: bool) -> None:
    """Replace the experts' tensors by those that the slots name."""
    finder = _Finder(tensors, interleaved)
    found = {
        name: finder.find(name, slot)
        for name, slot in slots.items()
        if slot.role in EXPERT_ROLES and name not in tensors
    }
    for name in finder.used:
        del tensors[name]
    tensors.update(found)
    if mixed := [name for name, stack in found.items() if isinstance(stack, LazyStack) and stack.is_mixed]:
        warnings.warn(
            f"{len(mixed)} stacks of experts, such as {mixed[0]}, are widened to 16 bits, since their experts"
            " differ in format; quantize= packs them again",
            stacklevel=5,
        )


class _Finder:
    def __init__(self, tensors: dict[str, Any], interleaved: bool) -> None:
        self._tensors, self._interleaved, self.used = tensors, interleaved, set[str]()

    def find(self, name: str, slot: Slot) -> Any:
        """The matrices of one projection, or its biases."""
        count, rows, *columns = slot.shape  # biases have no columns
        prefix, own_module, kind = name.rsplit(".", 2)
        module = "down_proj" if slot.role == "experts_down" else "gate_up_proj"
        stacked = f"{prefix}.{module}_bias" if kind == "bias" else f"{prefix}.{module}"
        is_stacked = stacked in self._tensors

        stored_rows, own_rows = rows, slice(None)
        if not is_stacked and f"{prefix}.0.{module}.{kind}" not in self._tensors:
            module = own_module
        elif module == "gate_up_proj":  # gate and up share a matrix, and each has half of its rows
            half, stored_rows = int(slot.role == "experts_up"), 2 * rows
            own_rows = slice(half, None, 2) if self._interleaved else slice(half * rows, (half + 1) * rows)

        if not is_stacked:
            parts = [self._take(f"{prefix}.{e}.{module}.{kind}", stored_rows, *columns) for e in range(count)]
            parts = parts if stored_rows == rows else [tensor[own_rows] for tensor in parts]
            return _stack(parts) if columns else torch.stack(parts)
        if self._interleaved and columns:
            whole = self._take(stacked, count, *columns, stored_rows).mT
        else:
            whole = self._take(stacked, count, stored_rows, *columns)
        return LazyStack(whole[:, own_rows], whole.dtype) if columns else whole[:, own_rows]

    def _take(self, name: str, *shape: int) -> Any:
        self.used.add(name)
        return checked(self._tensors, name, shape)


def _stack(parts: Sequence[Any]) -> LazyQuantized | LazyStack:
    formats = {part.format if isinstance(part, LazyQuantized) else None for part in parts}
    if len(formats) > 1 or (format := formats.pop()) is None:
        return LazyStack(parts, getattr(parts[0], "dtype", torch.bfloat16))

    def pack(device: torch.device) -> QuantizedWeight:
        data = torch.cat([part.pack(device).data for part in parts])
        return QuantizedWeight(data, parts[0].shape[1], format)

    return LazyQuantized((len(parts), *parts[0].shape), format, pack)
