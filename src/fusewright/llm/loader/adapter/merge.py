"""An adapter's changes, applied to a checkpoint's tensors. Each must find its weight."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor

from fusewright.llm.loader.checkpoint import StateDict
from fusewright.llm.loader.checks import checked
from fusewright.llm.loader.lora import LazyMerged, LoRA
from fusewright.llm.models.family import Family
from fusewright.llm.models.spec import ModelSpec, MoESpec

EXPERT_STACKS = (".experts.gate_up_proj", ".experts.down_proj")


@dataclass
class Adapter:
    """By the name of the weight that each change is for."""

    weights: dict[str, Tensor] = field(default_factory=dict)  # which replace the model's
    rows: dict[str, list[tuple[Sequence[int], Tensor]]] = field(default_factory=lambda: defaultdict(list))
    updates: dict[str, list[LoRA]] = field(default_factory=lambda: defaultdict(list))


def vocabulary_names(family: Family) -> tuple[str, str]:
    return f"{family.names['embedding']}.weight", f"{family.names['lm_head']}.weight"


def experts_of(spec: ModelSpec) -> MoESpec | None:
    return next((layer.mlp for layer in spec.layers if isinstance(layer.mlp, MoESpec)), None)


def merge(base: StateDict, adapter: Adapter, spec: ModelSpec, family: Family) -> StateDict:
    """A state dict with the adapter merged in, lazily. No tensor of `base` is written to.

    A tied LM head comes apart from the embedding if only one of them changes.
    """
    tensors, vocabulary = dict(base), vocabulary_names(family)
    if spec.tie_word_embeddings and (stored := [tensors[name] for name in vocabulary if name in tensors]):
        tensors = dict.fromkeys(vocabulary, stored[0]) | tensors
    dtypes = {name: getattr(tensor, "dtype", None) for name, tensor in tensors.items()}
    for name, weight in adapter.weights.items():
        _find(tensors, name, weight.shape, may_grow=name in vocabulary)
        tensors[name] = weight
        checked(tensors, name, weight.shape)
    for name, changes in adapter.rows.items():
        for indices, rows in changes:
            tensors[name] = _with_rows(tensors, name, indices, rows)
    updates: dict[str, list[LoRA]] = defaultdict(list)
    for name, loras in adapter.updates.items():
        for lora in loras:
            is_stack = name.endswith(EXPERT_STACKS)
            for target, part in (
                _per_expert(tensors, name, lora, spec, family) if is_stack else [(name, lora)]
            ):
                updates[target].append(part)
    for name, loras in updates.items():
        for lora in loras:
            _check_fit(tensors, name, lora)
            if lora.bias is not None:
                _add_bias(tensors, name, lora.scale * lora.bias.detach().float())
        matrix = tensors[name]
        tensors[name] = LazyMerged(
            matrix, dtypes.get(name) or matrix.dtype, [u.for_base(matrix) for u in loras]
        )
    for name in adapter.weights.keys() & vocabulary - updates.keys():
        if tensors[name].dtype != (dtype := dtypes[name]) and dtype:  # float32 for training's sake only
            tensors[name] = LazyMerged(tensors[name], dtype)
    return tensors


def _misfit(reason: str) -> ValueError:
    return ValueError(f"the adapter does not fit this model: {reason}")


def _find(tensors: StateDict, name: str, shape: Sequence[int], *, may_grow: bool = False) -> Tensor:
    """The weight that a change of this shape is for. With `may_grow` its number of rows may differ."""
    if name not in tensors:
        raise _misfit(f"it changes {name}, which the model does not have")
    if not isinstance(weight := tensors[name], Tensor):
        raise ValueError(
            f"an adapter cannot be merged into {name}, which is quantised; load the unquantised model with"
            " quantize="
        )
    if weight.shape[may_grow:] != tuple(shape)[may_grow:]:
        raise _misfit(f"it is for a {name} of shape {list(shape)}, and the model's has {list(weight.shape)}")
    return checked(tensors, name, weight.shape)


def _check_fit(tensors: StateDict, name: str, lora: LoRA) -> None:
    if lora.a.ndim != 2 or lora.b.ndim != 2:
        raise ValueError(f"the adapter of {name} is a convolution's, and only those of matrices are merged")
    matrix = _find(tensors, name, (len(lora.b), lora.a.shape[1]))
    if lora.magnitude is not None and lora.magnitude.shape != (matrix.shape[lora.is_embedding],):
        raise _misfit(f"DoRA's magnitudes for {name} have shape {list(lora.magnitude.shape)}")
    if lora.a.is_meta or lora.b.is_meta:
        raise ValueError(f"the adapter of {name} has no values: it is offloaded or on the meta device")


def _add_bias(tensors: dict[str, Any], name: str, change: Tensor) -> None:
    if (bias := f"{name.removesuffix('weight')}bias") not in tensors:
        raise ValueError(f"an adapter with lora_bias cannot be merged into {name}, which has no bias")
    old = _find(tensors, bias, change.shape)
    tensors[bias] = old.detach() + change.to(old.device)


def _with_rows(tensors: StateDict, name: str, indices: Sequence[int], rows: Tensor) -> Tensor:
    table = _find(tensors, name, rows.shape, may_grow=True).detach()
    if len(indices) != len(rows) or not all(0 <= index < len(table) for index in indices):
        raise _misfit(f"trainable_token_indices must name {len(rows)} of the {len(table):,} rows of {name}")
    return table.index_copy(0, torch.tensor(indices, device=table.device), rows.detach().to(table))


def _per_expert(
    tensors: dict[str, Any], name: str, lora: LoRA, spec: ModelSpec, family: Family
) -> Iterator[tuple[str, LoRA]]:
    """Split PEFT's one update for a stack of experts by expert. A stack in `tensors` is split likewise."""
    prefix, _, module = name.rpartition(".")
    if (moe := experts_of(spec)) is None or len(lora.a) % moe.num_experts:
        raise _misfit(f"it is for other experts in {prefix}")
    if (stack := tensors.pop(name, None)) is not None:
        for index, matrix in enumerate(stack.mT if family.interleaves_experts else stack):
            tensors[f"{prefix}.{index}.{module}.weight"] = matrix
    modules = [module]
    if f"{prefix}.0.{module}.weight" not in tensors:
        roles = ("experts_down",) if module == "down_proj" else ("experts_gate", "experts_up")
        modules = [family.names[role].rpartition(".")[2] for role in roles]
    a, b = lora.a.unflatten(0, (moe.num_experts, -1)), lora.b.unflatten(1, (-1, moe.num_experts))
    for index in range(moe.num_experts):
        for own, rows in zip(modules, b[..., index].chunk(len(modules)), strict=True):
            yield f"{prefix}.{index}.{own}.weight", replace(lora, a=a[index], b=rows)
