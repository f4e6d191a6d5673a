"""For a model family, the fused `forward` of each of its module classes, and what the report says of it."""

import importlib
import inspect
import typing
from collections.abc import Callable
from dataclasses import dataclass, field, is_dataclass
from types import ModuleType
from typing import Any

from torch import nn
from transformers.loss.loss_utils import ForCausalLMLoss
from transformers.modeling_outputs import CausalLMOutputWithPast
from transformers.utils import is_flash_linear_attention_available

from fusewright.hf import layers, loss, norms, projections, trl_head
from fusewright.hf.binding import Forward, forward_arg_names, is_intercepted
from fusewright.hf.families import FAMILIES, WRAPPERS, Family
from fusewright.hf.self_attention import qkv_layers, self_attention
from fusewright.nn.plain import is_dense_linear
from fusewright.ops.common.stream_checks import MAX_STREAMS
from fusewright.runtime.compat import may_be_hooked

_CACHE_ARG_NAMES = ("past_key_values", "cache")  # transformers has renamed the argument
# What a model's `forward` may take and not pass on to its backbone by name.
_HEAD_ARGUMENTS = {"labels", "logits_to_keep", "use_cache", "output_router_logits", "image_sizes"}
_NO_PRE_NORMS = "a layer with no norm before its branches adds its residuals apart from the norms"


@dataclass(frozen=True)
class PatchRule:
    """How to patch one module class. Without a `forward` the class is only reported as skipped."""

    module_class: type[nn.Module]
    forward: Forward | None
    description: str  # of the fusion, or why there is none
    signatures: tuple[str, ...] = ()  # of the class's forward: each that `forward` supports
    settings: dict[str, Any] = field(default_factory=dict)  # stored on the module, and pickled with it
    skip_reason: Callable[[Any], str | None] = lambda module: None  # why this instance cannot be fused
    # What this instance adds to the description, and why part of it runs unfused.
    details: Callable[[Any], tuple[str, str | None]] = lambda module: ("", None)


def patch_rules(model_type: str, text_type: str, skip_logits: bool) -> list[PatchRule]:
    family, modeling = FAMILIES[text_type], _modeling(text_type)

    def lookup(suffix: str) -> Any:
        return getattr(modeling, family.class_prefix + suffix)

    settings = {**family._asdict(), "source": modeling.__name__}
    rules = [PatchRule(lookup("RMSNorm"), norms.norm, "RMS norm", ("hidden_states", "x"), settings)]
    if text_type == "deepseek_v4":
        return rules + _deepseek_v4_rules(lookup)
    rules += _layer_rules(family, lambda suffix: lookup(family.text_infix + suffix), settings)
    left = {
        family.experts: "experts are left to transformers",
        family.short_conv: "a short convolution is left to transformers",
        family.gated_delta: "a gated delta layer is left to flash-linear-attention"
        + (
            ""
            if is_flash_linear_attention_available()
            else ": install it, or slow PyTorch code runs on a GPU"
        ),
    }
    rules += [PatchRule(lookup(suffix), None, reason) for suffix, reason in left.items() if suffix]
    if model_type in WRAPPERS:
        modeling, prefix = _modeling(model_type), WRAPPERS[model_type]
        head_class = getattr(modeling, prefix + "ForConditionalGeneration")
    else:
        head_class = lookup("ForCausalLM")
    return [*rules, _head_rule(head_class, modeling, model_type, skip_logits)]


def _modeling(model_type: str) -> ModuleType:
    name = model_type.removesuffix("_text")
    return importlib.import_module(f"transformers.models.{name}.modeling_{name}")


def _layer_rules(family: Family, lookup: Callable[[str], Any], settings: dict[str, Any]) -> list[PatchRule]:
    def with_cache_names(template: str) -> tuple[str, ...]:
        return tuple(template.format(cache=name) for name in _CACHE_ARG_NAMES)

    def attention_details(module: Any) -> tuple[str, str | None]:
        return projections.describe([*qkv_layers(module, settings), getattr(module, family.o_proj)], False)

    def activation_class(mlp: Any) -> str:
        return "SiLU" if family.act_fn is None else type(getattr(mlp, family.act_fn)).__name__

    def check_activation(mlp: Any) -> str | None:
        name = activation_class(mlp)
        return None if name in layers.ACTIVATIONS else f"its activation is {name}, and not SiLU or tanh GELU"

    def mlp_details(mlp: Any) -> tuple[str, str | None]:
        linears = [getattr(mlp, name) for name in family.mlp_projections]
        suffix, reason = projections.describe(linears, len(linears) == 3)
        if family.act_fn is not None and is_intercepted(getattr(mlp, family.act_fn)):
            suffix, reason = "", "its activation is hooked or wrapped, so the MLP runs unfused"
        return ("SwiGLU" if layers.ACTIVATIONS[activation_class(mlp)] == "silu" else "GeGLU") + suffix, reason

    def layer_details(layer: Any) -> tuple[str, str | None]:
        hooked = any(may_be_hooked(getattr(layer, name)) for name in family.pre_norms)
        return "", "a norm is hooked, so it is called apart from the residual" if hooked else None

    attention_arguments = forward_arg_names(lookup("Attention"))
    rules = [
        PatchRule(
            lookup("Attention"),
            self_attention,
            "QK norm + RoPE" if family.qk_norms else "RoPE",
            with_cache_names(family.attention_signature),
            settings | {"cache": "cache" if "cache" in attention_arguments else "past_key_values"},
            details=attention_details,
        ),
        PatchRule(
            lookup("DecoderLayer"),
            layers.decoder_layer,
            "residual + RMS norm",
            with_cache_names(family.layer_signature),
            settings,
            _check_layer if family.pre_norms else lambda _: _NO_PRE_NORMS,
            layer_details,
        ),
    ]
    if family.mlp_projections:
        signatures = (family.mlp_signature,)
        rules += [
            PatchRule(lookup("MLP"), layers.mlp, "", signatures, settings, check_activation, mlp_details)
        ]
    return rules


def _head_rule(head_class: Any, modeling: ModuleType, model_type: str, skip_logits: bool) -> PatchRule:
    returned = inspect.signature(head_class.forward).return_annotation
    classes = [option for option in (returned, *typing.get_args(returned)) if is_dataclass(option)]
    settings = {
        "skip_logits": skip_logits,
        "source": modeling.__name__,
        "output_class": classes[0] if classes else CausalLMOutputWithPast,
        "aux_loss": hasattr(modeling, "load_balancing_loss_func"),
        "softcap": model_type.startswith("gemma") and model_type != "gemma3",  # whose wrapper applies none
        "scales_logits": model_type == "granite",
    }

    def check(model: Any) -> str | None:
        if unknown := {*arguments} - {*forward_arg_names(type(model.model)), *_HEAD_ARGUMENTS}:
            return f"its forward has unknown arguments, ({', '.join(sorted(unknown))})"
        return None if model.loss_function is ForCausalLMLoss else "it has a loss function of its own"

    def details(model: Any) -> tuple[str, str | None]:
        if skip_logits and is_dense_linear(model.lm_head):
            return "head + cross-entropy" + trl_head.caveat(True), None
        reason = "the head has an adapter or a hook, or is sharded, so its logits are computed"
        return "cross-entropy" + trl_head.caveat(False), reason if skip_logits else None

    arguments = forward_arg_names(head_class)
    return PatchRule(head_class, loss.causal_lm, "", (" ".join(arguments),), settings, check, details)


def _deepseek_v4_rules(lookup: Callable[[str], Any]) -> list[PatchRule]:
    layer_signatures = (
        "hidden_states input_ids",
        "hidden_states input_ids attention_mask position_ids cache position_embeddings",
    )
    return [
        PatchRule(
            lookup("HyperConnection"),
            layers.hyper_connection,
            "mhc_pre",
            ("hidden_streams",),
            skip_reason=_check_streams,
        ),
        PatchRule(
            lookup("DecoderLayer"), layers.hyper_connected_layer, "mhc_pre with mhc_post", layer_signatures
        ),
        PatchRule(lookup("Attention"), None, "compressed attention has no fused form"),
        PatchRule(lookup("SparseMoeBlock"), None, "a mixture of experts has no fused form"),
        PatchRule(lookup("ForCausalLM"), None, "its loss takes in the router's, and is left to transformers"),
    ]


def _check_streams(connection: Any) -> str | None:
    return None if connection.hc_mult <= MAX_STREAMS else f"it has more than {MAX_STREAMS} streams"


def _check_layer(layer: Any) -> str | None:
    if not hasattr(layer, "self_attn"):
        return "a layer without attention adds its residuals apart from the norms"
    if getattr(layer, "enable_moe_block", False):
        return "a layer with experts beside its MLP adds its residuals apart from the norms"
    return None
