"""Which of a family's classes get which fused `forward`."""

import importlib
import inspect
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from torch import nn
from transformers.loss.loss_utils import ForCausalLMLoss

from fusewright.hf import attention, layers, loss
from fusewright.hf.binding import Forward
from fusewright.nn.plain import is_dense_linear
from fusewright.ops.common.stream_checks import MAX_STREAMS
from fusewright.runtime.compat import may_be_hooked

# The start of each family's class names, and whose attribute its attention window is.
FAMILIES = {
    "llama": ("Llama", None),
    "mistral": ("Mistral", "config"),
    "qwen2": ("Qwen2", "module"),
    "qwen3": ("Qwen3", "module"),
    "deepseek_v4": ("DeepseekV4", None),
}
_CACHES = ("past_key_values", "cache")  # transformers has renamed the argument


@dataclass(frozen=True)
class Part:
    """One kind of module. Without a `forward` it is known, and left as it is."""

    owner: type[nn.Module]
    forward: Forward | None
    description: str  # of the fusion, or why there is none
    arguments: tuple[str, ...] = ()  # each spelling of the class's signature that `forward` knows
    settings: dict[str, Any] = field(default_factory=dict)
    obstacle: Callable[[Any], str | None] = lambda module: None  # to fusing this instance
    shortfall: Callable[[Any], str | None] = lambda module: None  # what of it runs unfused for now


def parts_of(family: str, skip_logits: bool) -> list[Part]:
    source = importlib.import_module(f"transformers.models.{family}.modeling_{family}")
    prefix, window = FAMILIES[family]

    def named(suffix: str) -> Any:
        return getattr(source, prefix + suffix)

    if family == "deepseek_v4":
        layer = (
            "hidden_states input_ids",
            "hidden_states input_ids attention_mask position_ids cache position_embeddings",
        )
        return [
            Part(named("RMSNorm"), layers.norm_in_input_dtype, "RMS norm", ("hidden_states",)),
            Part(
                named("HyperConnection"),
                layers.hyper_connection,
                "mhc_pre",
                ("hidden_streams",),
                obstacle=_streams,
            ),
            Part(named("DecoderLayer"), layers.hyper_connected_layer, "mhc_pre with mhc_post", layer),
            Part(named("Attention"), None, "compressed attention has no fused form"),
            Part(named("SparseMoeBlock"), None, "a mixture of experts has no fused form"),
            Part(named("ForCausalLM"), None, "its loss takes in the router's, and is left to transformers"),
        ]

    def spelled(text: str) -> tuple[str, ...]:
        return tuple(text.format(cache) for cache in _CACHES)

    cache = next((name for name in _CACHES if name in arguments_of(named("Attention"))), None)
    head = "input_ids attention_mask position_ids {} inputs_embeds labels use_cache logits_to_keep"
    return [
        Part(named("RMSNorm"), layers.norm, "RMS norm", ("hidden_states",)),
        Part(named("MLP"), layers.mlp, "SwiGLU", ("x",), obstacle=_activation, shortfall=_projections),
        Part(
            named("Attention"),
            layers.attention,
            "QK norm + RoPE" if family == "qwen3" else "RoPE",
            spelled("hidden_states position_embeddings attention_mask {}"),
            # Unpickling `interface` registers it, in a process that has never called `patch`.
            {"cache": cache, "window": window, "source": source.__name__, "interface": attention.attend},
        ),
        Part(
            named("DecoderLayer"),
            layers.decoder_layer,
            "residual + RMS norm",
            spelled("hidden_states attention_mask position_ids {} use_cache position_embeddings"),
            shortfall=_norms,
        ),
        Part(
            named("ForCausalLM"),
            loss.causal_lm,
            "head + cross-entropy" if skip_logits else "cross-entropy",
            spelled(head),
            {"arguments": arguments_of(named("ForCausalLM")), "skip_logits": skip_logits},
            obstacle=_loss,
            shortfall=_head if skip_logits else lambda model: None,
        ),
    ]


def arguments_of(owner: type[nn.Module]) -> tuple[str, ...]:
    """The names in its `forward`'s signature, without `self` and `**kwargs`."""
    parameters = list(inspect.signature(owner.forward).parameters.values())[1:]
    return tuple(parameter.name for parameter in parameters if parameter.kind != parameter.VAR_KEYWORD)


def _activation(mlp: Any) -> str | None:
    name = type(mlp.act_fn).__name__
    return None if name in ("SiLU", "SiLUActivation") else f"its activation is {name}, and not SiLU"


def _streams(connection: Any) -> str | None:
    return None if connection.hc_mult <= MAX_STREAMS else f"it has more than {MAX_STREAMS} streams"


def _loss(model: Any) -> str | None:
    return None if model.loss_function is ForCausalLMLoss else "it has a loss function of its own"


def _projections(mlp: Any) -> str | None:
    if layers.recomputes_activation(mlp):
        return None
    return "a projection has a bias, an adapter or a hook, so the activation is saved and not recomputed"


def _norms(layer: Any) -> str | None:
    hooked = may_be_hooked(layer.input_layernorm) or may_be_hooked(layer.post_attention_layernorm)
    return "a norm is hooked, so it is called apart from the residual" if hooked else None


def _head(model: Any) -> str | None:
    plain = is_dense_linear(model.lm_head)
    return None if plain else "the head has an adapter or a hook, or is sharded, so its logits are computed"
