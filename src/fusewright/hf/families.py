"""For each model family, the fused `forward` of each of its module classes."""

import importlib
import inspect
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from torch import nn
from transformers.loss.loss_utils import ForCausalLMLoss

from fusewright.hf import attention, layers, loss
from fusewright.hf.binding import Forward
from fusewright.nn.plain import is_dense_linear
from fusewright.ops.common.stream_checks import MAX_STREAMS
from fusewright.runtime.compat import may_be_hooked


class Family(NamedTuple):
    class_prefix: str
    window_source: Literal["config", "module"] | None = None  # which has the `sliding_window` attribute


FAMILIES = {
    "llama": Family("Llama"),
    "mistral": Family("Mistral", "config"),
    "qwen2": Family("Qwen2", "module"),
    "qwen3": Family("Qwen3", "module"),
    "deepseek_v4": Family("DeepseekV4"),
}
_CACHE_ARG_NAMES = ("past_key_values", "cache")  # transformers has renamed the argument


@dataclass(frozen=True)
class PatchRule:
    """How to patch one module class. Without a `forward` the class is only reported as skipped."""

    module_class: type[nn.Module]
    forward: Forward | None
    description: str  # of the fusion, or why there is none
    signatures: tuple[str, ...] = ()  # of the class's forward: each that `forward` supports
    settings: dict[str, Any] = field(default_factory=dict)  # stored on the module, and pickled with it
    skip_reason: Callable[[Any], str | None] = lambda module: None  # why this instance cannot be fused
    partial_reason: Callable[[Any], str | None] = lambda module: None  # why part of it runs unfused


def patch_rules(family: str, skip_logits: bool) -> list[PatchRule]:
    modeling = importlib.import_module(f"transformers.models.{family}.modeling_{family}")
    prefix, window = FAMILIES[family].class_prefix, FAMILIES[family].window_source

    def lookup(suffix: str) -> Any:
        return getattr(modeling, prefix + suffix)

    if family == "deepseek_v4":
        layer_signatures = (
            "hidden_states input_ids",
            "hidden_states input_ids attention_mask position_ids cache position_embeddings",
        )
        return [
            PatchRule(lookup("RMSNorm"), layers.norm_in_input_dtype, "RMS norm", ("hidden_states",)),
            PatchRule(
                lookup("HyperConnection"),
                layers.hyper_connection,
                "mhc_pre",
                ("hidden_streams",),
                skip_reason=_check_streams,
            ),
            PatchRule(
                lookup("DecoderLayer"),
                layers.hyper_connected_layer,
                "mhc_pre with mhc_post",
                layer_signatures,
            ),
            PatchRule(lookup("Attention"), None, "compressed attention has no fused form"),
            PatchRule(lookup("SparseMoeBlock"), None, "a mixture of experts has no fused form"),
            PatchRule(
                lookup("ForCausalLM"), None, "its loss takes in the router's, and is left to transformers"
            ),
        ]

    def with_cache_names(template: str) -> tuple[str, ...]:
        return tuple(template.format(cache) for cache in _CACHE_ARG_NAMES)

    cache_arg = next(
        (name for name in _CACHE_ARG_NAMES if name in forward_arg_names(lookup("Attention"))), None
    )
    lm_signature = "input_ids attention_mask position_ids {} inputs_embeds labels use_cache logits_to_keep"
    return [
        PatchRule(lookup("RMSNorm"), layers.norm, "RMS norm", ("hidden_states",)),
        PatchRule(
            lookup("MLP"),
            layers.mlp,
            "SwiGLU",
            ("x",),
            skip_reason=_check_activation,
            partial_reason=_check_projections,
        ),
        PatchRule(
            lookup("Attention"),
            layers.attention,
            "QK norm + RoPE" if family == "qwen3" else "RoPE",
            with_cache_names("hidden_states position_embeddings attention_mask {}"),
            # Unpickling `interface` imports and so registers it, even if `patch` is never called.
            {
                "cache": cache_arg,
                "window": window,
                "source": modeling.__name__,
                "interface": attention.attend,
            },
        ),
        PatchRule(
            lookup("DecoderLayer"),
            layers.decoder_layer,
            "residual + RMS norm",
            with_cache_names("hidden_states attention_mask position_ids {} use_cache position_embeddings"),
            partial_reason=_check_norms,
        ),
        PatchRule(
            lookup("ForCausalLM"),
            loss.causal_lm,
            "head + cross-entropy" if skip_logits else "cross-entropy",
            with_cache_names(lm_signature),
            {"arguments": forward_arg_names(lookup("ForCausalLM")), "skip_logits": skip_logits},
            skip_reason=_check_loss,
            partial_reason=_check_lm_head if skip_logits else lambda model: None,
        ),
    ]


def forward_arg_names(module_class: type[nn.Module]) -> tuple[str, ...]:
    """The parameter names of its `forward`, without `self` and `**kwargs`."""
    parameters = list(inspect.signature(module_class.forward).parameters.values())[1:]
    return tuple(parameter.name for parameter in parameters if parameter.kind != parameter.VAR_KEYWORD)


def _check_activation(mlp: Any) -> str | None:
    name = type(mlp.act_fn).__name__
    return None if name in ("SiLU", "SiLUActivation") else f"its activation is {name}, and not SiLU"


def _check_streams(connection: Any) -> str | None:
    return None if connection.hc_mult <= MAX_STREAMS else f"it has more than {MAX_STREAMS} streams"


def _check_loss(model: Any) -> str | None:
    return None if model.loss_function is ForCausalLMLoss else "it has a loss function of its own"


def _check_projections(mlp: Any) -> str | None:
    if layers.recomputes_activation(mlp):
        return None
    return "a projection has a bias, an adapter or a hook, so the activation is saved and not recomputed"


def _check_norms(layer: Any) -> str | None:
    hooked = may_be_hooked(layer.input_layernorm) or may_be_hooked(layer.post_attention_layernorm)
    return "a norm is hooked, so it is called apart from the residual" if hooked else None


def _check_lm_head(model: Any) -> str | None:
    dense = is_dense_linear(model.lm_head)
    return None if dense else "the head has an adapter or a hook, or is sharded, so its logits are computed"
