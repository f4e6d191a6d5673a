"""A layer's experts, from the layouts that checkpoints have to one stack for each projection.

| layout | tensors under `experts.` |
|---|---|
| per expert | `0.gate_proj.weight`, `0.up_proj.weight`, `0.down_proj.weight`, `1.gate_proj.weight`, ... |
| stacked | `gate_up_proj`, which is `[experts, 2 × intermediate, hidden]`, and `down_proj` |
| gpt-oss's | the same but transposed, with gate and up in alternate rows, and with `_bias` for each |

Nothing is read or copied here but biases.
"""

import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from fusewright.llm.loader.checkpoint import LazyQuantized, LazyStack
from fusewright.llm.loader.checks import checked
from fusewright.llm.models.build import Slot
from fusewright.ops.quantized_linear import QuantizedWeight

_STACKED_NAMES = {"experts_gate": "gate_up_proj", "experts_up": "gate_up_proj", "experts_down": "down_proj"}


def stack_experts(tensors: dict[str, Any], slots: Mapping[str, Slot], *, interleaved: bool) -> None:
    """Replace the experts' tensors by those that the slots name."""
    used: set[str] = set()

    def take(name: str, *shape: int) -> Any:
        used.add(name)
        return checked(tensors, name, shape)

    mixed = []
    for name, slot in slots.items():
        if slot.role not in _STACKED_NAMES or slot.suffix != ".weight" or name in tensors:
            continue
        (count, rows, columns), (prefix, own, _) = slot.shape, name.rsplit(".", 2)
        module, height, part = _STACKED_NAMES[slot.role], rows, slice(None)
        if f"{prefix}.{module}" not in tensors and f"{prefix}.0.{module}.weight" not in tensors:
            module = own
        elif slot.role != "experts_down":
            half, height = int(slot.role == "experts_up"), 2 * rows
            part = slice(half, None, 2) if interleaved else slice(half * rows, (half + 1) * rows)

        if (stacked := f"{prefix}.{module}") in tensors:
            whole = (
                take(stacked, count, columns, height).mT
                if interleaved
                else take(stacked, count, height, columns)
            )
            tensors[name] = LazyStack(whole[:, part], whole.dtype)
        else:
            parts = [take(f"{prefix}.{e}.{module}.weight", height, columns) for e in range(count)]
            tensors[name] = _stack(parts if height == rows else [matrix[part] for matrix in parts])
            if isinstance(tensors[name], LazyStack) and not all(isinstance(p, Tensor) for p in parts):
                mixed.append(name)
        if (bias := f"{prefix}.{own}.bias") in slots:
            if f"{stacked}_bias" in tensors:
                biases = take(f"{stacked}_bias", count, height)
            else:
                biases = torch.stack([take(f"{prefix}.{e}.{module}.bias", height) for e in range(count)])
            tensors[bias] = biases[:, part].flatten()
    for name in used:
        del tensors[name]
    if mixed:
        warnings.warn(
            f"{len(mixed)} stacks of experts, such as {mixed[0]}, are widened to 16 bits, since their experts"
            " differ in format",
            stacklevel=4,
        )


def _stack(parts: Sequence[Any]) -> LazyQuantized | LazyStack:
    formats = {part.format if isinstance(part, LazyQuantized) else None for part in parts}
    if len(formats) > 1 or (format := formats.pop()) is None:
        return LazyStack(parts, getattr(parts[0], "dtype", torch.bfloat16))

    def pack(device: torch.device) -> QuantizedWeight:
        data = torch.cat([part.pack(device).data for part in parts])
        return QuantizedWeight(data, parts[0].shape[1], format)

    return LazyQuantized((len(parts), *parts[0].shape), format, pack)
