"""An adapter as PEFT's `save_pretrained` writes it. PEFT itself is not needed."""

import math
import re
from collections import defaultdict
from collections.abc import Mapping
from typing import Any

from torch import Tensor

from fusewright.llm.loader import shards
from fusewright.llm.loader.adapter.in_memory import WRAPPERS, require_lora
from fusewright.llm.loader.adapter.merge import Adapter, experts_of, vocabulary_names
from fusewright.llm.loader.files import Files, read_json
from fusewright.llm.loader.lora import LoRA
from fusewright.llm.models.family import Family
from fusewright.llm.models.spec import ModelSpec
from fusewright.runtime.checks import Checks

CONFIG, WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
# With these an adapter is no sum of the base weight and a product.
_UNSUPPORTED = (
    *("alora_invocation_tokens", "arrow_config", "kasa_config", "layer_replication", "monteclora_config"),
    *("use_bdlora", "use_qalora"),
)
_PLAIN_INITS = (True, False, None, "gaussian", "eva", "orthogonal")  # others may change the base weights
_LORA_PART = re.compile(r"(.*)\.lora_((?:embedding_)?[AB]|B\.bias|magnitude_vector)(?:\.weight)?")
_TOKENS = ".token_adapter.trainable_tokens_delta"
_COPY = re.compile(r"\.modules_to_save\b")

_check = Checks(CONFIG)


def read_config(files: Files) -> dict[str, Any]:
    config = read_json(files.require(CONFIG))
    require_lora(config.get("peft_type"))
    if option := next(filter(config.get, _UNSUPPORTED), None):
        raise ValueError(f"{files.name}: an adapter with {option} cannot be merged")
    if (init := config.get("init_lora_weights")) not in _PLAIN_INITS:
        raise ValueError(
            f"{files.name}: an adapter with init_lora_weights={init!r} may be for changed base weights; load"
            " it with PEFT and give that model, or save it with path_initial_model_for_weight_conversion="
        )
    return config


def read(
    files: Files, config: Mapping[str, Any], select: shards.Selection, spec: ModelSpec, family: Family
) -> Adapter:
    tensors, adapter = _read_tensors(files), Adapter()
    # By the module's path as it was trained, which the config's patterns match, and then by ours.
    modules: dict[tuple[str, str], dict[str, Tensor]] = defaultdict(dict)
    originals: dict[str, Tensor] = {}  # the base model's own weights
    copies: dict[str, Tensor] = {}  # those of `modules_to_save`
    for key, name in select(tensors).items():
        if part := _LORA_PART.fullmatch(name):
            modules[key.rpartition(".lora_")[0], part[1]][part[2]] = tensors[key]
        elif name.endswith(_TOKENS):
            indices = _token_indices(config, key.removesuffix(_TOKENS))
            adapter.rows[f"{name.removesuffix(_TOKENS)}.weight"].append((indices, tensors[key]))
        else:
            weights = copies if _is_copy(config, key) else originals
            weights[WRAPPERS.sub("", _COPY.sub("", name))] = tensors[key]
    for (path, module), parts in modules.items():
        name, lora = _lora(config, WRAPPERS.sub("", path), WRAPPERS.sub("", module), parts, spec)
        adapter.updates[name].append(lora)
    embedding, head = vocabulary_names(family)
    if spec.tie_word_embeddings:
        for one, other in ((embedding, head), (head, embedding)):
            if one in originals:
                originals.setdefault(other, originals[one])
        if embedding in adapter.rows:
            adapter.rows.setdefault(head, adapter.rows[embedding])
    adapter.weights = originals | copies
    return adapter


def _read_tensors(files: Files) -> dict[str, Tensor]:
    if (path := files.find(WEIGHTS)) is None:
        raise files.missing(WEIGHTS, " (a pickled adapter_model.bin is never loaded)")
    with shards.open_safetensors(path) as file:
        tensors = {key.removeprefix("base_model.model."): file.get_tensor(key) for key in file.keys()}
    if not tensors:
        raise ValueError(f"{path} holds no tensors")
    for key, tensor in tensors.items():
        if not tensor.numel() or not tensor.ndim:  # as a sharded run saves them, unless it gathers first
            raise ValueError(f"{path}: {key} has shape {list(tensor.shape)}")
        if ".lora_" in key and not tensor.isfinite().all():
            raise ValueError(f"{path}: {key} holds NaN or infinity")
    return tensors


def _is_copy(config: Mapping[str, Any], key: str) -> bool:
    is_listed = key.rpartition(".")[0].endswith(tuple(config.get("modules_to_save") or ()))
    return bool(_COPY.search(key)) or (is_listed and not WRAPPERS.search(key))


def _token_indices(config: Mapping[str, Any], path: str) -> list[int]:
    indices = config.get("trainable_token_indices")
    if isinstance(indices, dict):
        indices = next((own for module, own in indices.items() if path.endswith(module)), None)
    if not isinstance(indices, list) or not all(isinstance(index, int) for index in indices):
        _check.fail("trainable_token_indices", f"list the tokens of {path}", repr(indices))
    return indices


def _lora(
    config: Mapping[str, Any], path: str, module: str, parts: Mapping[str, Tensor], spec: ModelSpec
) -> tuple[str, LoRA]:
    """The name of the weight that a module's `parts` update, and that update."""
    is_embedding = any(part.startswith("embedding_") for part in parts)
    pair = ("embedding_A", "embedding_B") if is_embedding else ("A", "B")
    for part in (*pair, *["magnitude_vector"] * bool(config.get("use_dora"))):
        if part not in parts:
            raise ValueError(f"the adapter is missing {path}.lora_{part}")
    a, b = (parts[part] for part in pair)
    parameter, count = "weight", 1
    if module.endswith(".experts") and (moe := experts_of(spec)):  # the file does not say which stack
        is_down = (len(b), a.shape[-1]) == (spec.hidden_size, moe.intermediate_size)
        parameter, count = "down_proj" if is_down else "gate_up_proj", moe.num_experts
    if f"{path}.{parameter}".endswith(tuple(config.get("target_parameters") or ())):
        path = f"{path}.{parameter}"
    rank = _setting(config, "r", "rank_pattern", path)
    alpha = _setting(config, "lora_alpha", "alpha_pattern", path)
    if len(a) != rank * count or b.shape[1:2] != (rank * count,):
        shapes = f"{list(a.shape)} and {list(b.shape)}"
        raise ValueError(f"{CONFIG} gives {path} rank {rank}, but its matrices have shapes {shapes}")
    scale = alpha / (math.sqrt(rank) if config.get("use_rslora") else rank)
    a, b = (b.T, a.T) if is_embedding else (a, b)
    lora = LoRA(a, b, scale, parts.get("magnitude_vector"), parts.get("B.bias"), is_embedding)
    return f"{module}.{parameter}", lora


def _setting(config: Mapping[str, Any], name: str, patterns: str, path: str) -> float:
    """The first pattern that matches the end of the path overrides the common value."""
    try:
        matching = (
            v for k, v in (config.get(patterns) or {}).items() if re.fullmatch(rf"(.*\.)?({k})", path)
        )
        value = next(matching, config.get(name))
    except (AttributeError, re.error):
        _check.fail(patterns, "map regular expressions to numbers", repr(config[patterns]))
    if not isinstance(value, int | float) or not math.isfinite(value):
        _check.fail(name, "be a number", repr(value))
    return value
