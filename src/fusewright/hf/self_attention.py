"""The fused `forward` of an attention module."""

import sys
from typing import Any

import torch
from torch import Tensor
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from fusewright.hf import attention
from fusewright.hf.binding import can_bypass, named_arguments, settings_of
from fusewright.hf.lora_attention import Options, Positions, lora_attention
from fusewright.hf.norms import eps_of, scale_of
from fusewright.hf.projections import project, with_lora
from fusewright.ops import rope
from fusewright.ops.attention.checks import MAX_HEAD_DIM
from fusewright.ops.qk_norm_rope import qk_norm_rope
from fusewright.runtime.compat import submodules

# The fields of a `Family` that add a step which `lora_attention` lacks.
_EXTRA_STEPS = ("joint_qk_norms", "output_gate", "scales_queries", "shares_kv", "sinks", "half_width_rope")


def self_attention(module: Any, *args: Any, **kwargs: Any) -> Any:
    settings = settings_of(module)
    kwargs = named_arguments(settings, args, kwargs)
    cache = kwargs.pop(settings["cache"], None)
    if "past_key_values" in kwargs or len(args) > len(settings["arguments"]):  # only the class handles these
        return NotImplemented
    x, mask = kwargs.pop("hidden_states"), kwargs.pop("attention_mask", None)
    shared_kv = kwargs.pop("shared_kv_states") if settings["shares_kv"] else None
    cos, sin = kwargs.pop("position_embeddings")
    if cache is None and (out := _as_one_node(module, settings, x, cos, sin, mask)) is not None:
        return out, None

    q, k, v, gate = _project_qkv(module, settings, x)
    q, k = _norm_and_rope(module, settings, q, k, cos, sin)
    if settings["scales_queries"]:
        q = q * _query_scale(module.config.rope_parameters, kwargs["position_ids"]).to(q.dtype)
    if k is None:
        k, v = (part.to(q.device) for part in shared_kv[module.layer_type])  # type: ignore[index]
    else:
        v = (module.v_norm(v) if settings["shares_kv"] else v).transpose(1, 2)
        if cache is not None:
            extras = {"kwargs": kwargs} if settings["cache"] == "cache" else {}  # added with the rename
            k, v = cache.update(k, v, module.layer_idx, **extras)
    if shared_kv is not None and module.store_full_length_kv:
        shared_kv[module.layer_type] = k, v

    out, attn_weights = _attend(module, settings, q, k, v, mask, kwargs)
    if gate is not None:
        out = out * gate.sigmoid()
    (out,) = project((getattr(module, settings["o_proj"]),), out.reshape(*x.shape[:-1], -1).contiguous())
    return out, attn_weights


def qkv_layers(module: Any, settings: dict[str, Any]) -> list[Any]:
    """Gemma 4 has layers without `v_proj`, and layers that project only queries."""
    names = settings["qkv"][:1] if settings["shares_kv"] and module.is_kv_shared_layer else settings["qkv"]
    layers = [getattr(module, name) for name in names]
    return [layer for layer in layers if layer is not None]


def _as_one_node(
    module: Any, settings: dict[str, Any], x: Tensor, cos: Tensor, sin: Tensor, mask: Any
) -> Tensor | None:
    """The output of `lora_attention`, or None unless that would do exactly the work of the separate ops."""
    # If `x` needs no gradient, as in the first layer, the separate ops may skip part of the backward pass.
    if torch.compiler.is_compiling() or not x.requires_grad or not attention.is_encoded(mask):
        return None
    if len(settings["qkv"]) != 3 or any(map(settings.get, _EXTRA_STEPS)) or not _uses_rope(module):
        return None
    if module.head_dim > MAX_HEAD_DIM or _dropout(module) or (attention.is_packed(mask) and len(x) > 1):
        return None
    children = submodules(module)
    output = with_lora([children[settings["o_proj"]]], x)
    inputs = output and with_lora([children[name] for name in settings["qkv"]], x)
    norms = [children[name] for name in settings["qk_norms"] or ()]
    if not output or not inputs or (norms and not _can_fuse(norms)):
        return None
    positions, eps = Positions(cos, sin, *attention.decode(mask)), eps_of(norms[0]) if norms else 0.0
    options = Options(module.head_dim, module.scaling, _window(module, settings), eps)
    return lora_attention(x, inputs + output, [*map(scale_of, norms)], positions, options)


def _project_qkv(module: Any, settings: dict[str, Any], x: Tensor) -> tuple[Any, ...]:
    """q, k, v and the output gate, each `[B, T, H, D]` or None."""
    outputs, head_dim, gate = project(qkv_layers(module, settings), x), module.head_dim, None
    if len(settings["qkv"]) == 1:
        kv_width = module.num_key_value_heads * head_dim
        outputs = outputs[0].split([outputs[0].shape[-1] - 2 * kv_width, kv_width, kv_width], -1)
    if names := settings["joint_qk_norms"]:
        outputs = getattr(module, names[0])(outputs[0]), getattr(module, names[1])(outputs[1]), outputs[2]
    q, *kv = (torch.unflatten(part, -1, (-1, head_dim)) for part in outputs)
    if settings["output_gate"]:
        q, gate = q.unflatten(-2, (-1, 2)).unbind(-2)
    return (q, kv[0], kv[-1], gate) if kv else (q, None, None, gate)


def _norm_and_rope(
    module: Any, settings: dict[str, Any], q: Tensor, k: Tensor | None, cos: Tensor, sin: Tensor
) -> tuple[Tensor, Any]:
    """QK norm if the family has it, then RoPE. Transposes `[B, T, H, D]` to `[B, H, T, D]`."""
    if settings["half_width_rope"]:
        cos, sin = cos.repeat(1, 1, 2), sin.repeat(1, 1, 2)
    norms = [getattr(module, name) for name in (settings["qk_norms"] or ())[: 1 if k is None else 2]]
    fuses_norms = _can_fuse(norms)
    if norms and not fuses_norms:
        q, k = norms[0](q), None if k is None else norms[1](k)
    # The kernels take both, so without keys one query head stands in for them.
    pair = q.transpose(1, 2), (q[:, :, :1].detach() if k is None else k).transpose(1, 2)
    if fuses_norms:
        pair = qk_norm_rope(*pair, scale_of(norms[0]), scale_of(norms[-1]), cos, sin, eps_of(norms[0]))
    elif _uses_rope(module):
        pair = rope(*pair, cos, sin)
    return pair[0], None if k is None else pair[1]


def _can_fuse(norms: list[Any]) -> bool:
    return all(can_bypass(norm) for norm in norms) and len({eps_of(norm) for norm in norms}) == 1


def _uses_rope(module: Any) -> bool:
    return module.__dict__.get("use_rope", True)


def _query_scale(rope_parameters: dict[str, Any], position_ids: Tensor) -> Tensor:
    contexts = position_ids // rope_parameters["original_max_position_embeddings"]
    return (1 + rope_parameters["llama_4_scaling_beta"] * torch.log1p(contexts))[:, None, :, None]


def _attend(
    module: Any, settings: dict[str, Any], q: Tensor, k: Tensor, v: Tensor, mask: Any, options: dict[str, Any]
) -> tuple[Tensor, Any]:
    if settings["window_source"]:
        options["sliding_window"] = _window(module, settings)
    if settings["sinks"]:
        options["s_aux"] = module.sinks
    # By the mask, since the config no longer names our attention when checkpointing runs a layer again.
    if attention.is_encoded(mask):
        attention_fn = attention.attend
    else:
        eager = sys.modules[settings["source"]].eager_attention_forward
        attention_fn = ALL_ATTENTION_FUNCTIONS.get_interface(module.config._attn_implementation, eager)
    return attention_fn(module, q, k, v, mask, dropout=_dropout(module), scaling=module.scaling, **options)


def _window(module: Any, settings: dict[str, Any]) -> int | None:
    if not settings["window_source"]:
        return None
    return (module if settings["window_source"] == "module" else module.config).sliding_window


def _dropout(module: Any) -> float:
    return module.__dict__.get("attention_dropout", 0.0) if module.training else 0.0
