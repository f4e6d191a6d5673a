"""The adapters in a live model, read from PEFT's layers, whose scales and switches can be changed."""

import re
from typing import Any

import transformers
from torch import Tensor, nn

from fusewright.llm.loader.adapter.merge import Adapter
from fusewright.llm.loader.lora import LoRA
from fusewright.llm.loader.shards import Selection
from fusewright.runtime.compat import unwrap_compiled

WRAPPERS = re.compile(r"\.(base_layer|original_module|token_adapter)\b")  # what PEFT adds to a weight's name
_PEFTS_OWN = re.compile(r"\.(lora_|trainable_tokens_|modules_to_save\.)")
_DORA = ("DoraLinearVariant", "DoraEmbeddingVariant")


def has_adapter(model: nn.Module) -> bool:
    """Raises if one is no LoRA. `peft_config` alone says nothing, since unloading may leave it behind."""
    has_layers = any("base_layer" in _children(part) for part in model.modules())
    if not has_layers and not hasattr(model, "active_peft_config"):
        return False
    for config in getattr(model, "peft_config", {}).values():
        require_lora(config.peft_type.value)
    return True


def require_lora(peft_type: Any) -> None:
    if peft_type != "LORA":
        raise ValueError(
            f"only LoRA adapters are merged, and this one's peft_type is {peft_type}; if PEFT can merge it,"
            " load the result of model.merge_and_unload()"
        )


def unwrap(model: nn.Module) -> Any:
    """The transformers model. PEFT's layers are inside it."""
    inner = (part for part in model.modules() if isinstance(part, transformers.PreTrainedModel))
    return next(inner) if hasattr(model, "peft_config") else unwrap_compiled(model)


def read(model: nn.Module, select: Selection) -> tuple[dict[str, Tensor], Adapter]:
    """The base model's tensors, and what its active adapters change."""
    state = {WRAPPERS.sub("", k): v for k, v in model.state_dict().items() if not _PEFTS_OWN.search(k)}
    names, adapter = select(state), Adapter()
    module: Any
    for path, module in model.named_modules():
        if "modules_to_save" in (children := _children(module)):
            for active in () if module.disable_adapters else module.active_adapters:
                if active in module.modules_to_save:
                    trained = module.modules_to_save[active].state_dict(prefix=f"{path}.")
                    adapter.weights |= {names[k]: v for k, v in trained.items() if k in names}
        elif "base_layer" in children:
            weight = f"{WRAPPERS.sub('', path)}.{getattr(module, 'parameter_name', 'weight')}"
            if weight in state and weight not in names:
                continue  # of a part that is not loaded, such as a vision tower
            if children.isdisjoint(("lora_A", "trainable_tokens_delta")):
                raise ValueError(f"only LoRA adapters are merged, and {path} is a {type(module).__name__}")
            name, unmerged = names.get(weight, weight), _unmerged(module, path)
            if "trainable_tokens_delta" in children:
                rows = module.trainable_tokens_delta
                adapter.rows[name] += [(module.token_indices[k], rows[k]) for k in unmerged if k in rows]
            elif loras := [_lora(module, active) for active in unmerged if active in module.scaling]:
                adapter.updates[name] += loras
    return {new: state[old] for old, new in names.items()}, adapter


def _children(module: nn.Module) -> set[str]:
    """PEFT's layers are known by these. `hasattr` would see through its wrappers."""
    return {name for name, _ in module.named_children()}


def _unmerged(layer: Any, path: str) -> list[str]:
    """The adapters that its forward pass would add to its weight."""
    if layer.merged and layer.disable_adapters:
        raise ValueError(f"the adapter of {path} is disabled but still merged; call model.unmerge_adapter()")
    return [] if layer.merged or layer.disable_adapters else layer.active_adapters


def _lora(layer: Any, name: str) -> LoRA:
    magnitude, scale = None, layer.scaling[name]
    if name in layer.lora_variant:
        if (variant := type(layer.lora_variant[name]).__name__) not in _DORA:
            raise ValueError(f"of LoRA's variants only DoRA is merged, and adapter {name!r} is a {variant}")
        magnitude = layer.lora_magnitude_vector[name].weight
    if name in layer.lora_embedding_A:
        a, b = layer.lora_embedding_A[name], layer.lora_embedding_B[name]
        return LoRA(b.T, a.T, scale, magnitude, is_embedding=True)
    return LoRA(
        layer.lora_A[name].weight, layer.lora_B[name].weight, scale, magnitude, layer.lora_B[name].bias
    )
