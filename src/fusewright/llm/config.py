"""The shape of a model, read from its transformers config. What we cannot run is refused here."""

from dataclasses import dataclass
from typing import Any

from fusewright.llm.rotary import Rotary, read_rotary
from fusewright.runtime.checks import Checks

FAMILIES = {
    "llama": "LlamaForCausalLM",
    "mistral": "MistralForCausalLM",
    "qwen2": "Qwen2ForCausalLM",
    "qwen3": "Qwen3ForCausalLM",
}
MAX_LAYERS = 4096
MAX_HEAD_DIM = 256
MAX_POSITIONS = 2**24  # float32 holds every position up to here


@dataclass(frozen=True)
class ModelConfig:
    vocabulary: int
    width: int
    hidden: int  # of the feed-forward block
    heads: int
    kv_heads: int
    head_dim: int
    windows: tuple[int, ...]  # per layer: how many of the latest positions attention sees
    context: int
    eps: float
    rotary: Rotary
    tied: bool
    qkv_bias: bool
    out_bias: bool
    mlp_bias: bool
    qk_norm: bool

    @property
    def layers(self) -> int:
        return len(self.windows)


def check_family(model_type: Any) -> None:
    if not isinstance(model_type, str) or model_type not in FAMILIES:
        raise ValueError(f"unsupported architecture {model_type!r}; supported are {', '.join(FAMILIES)}")


def read_config(source: Any) -> ModelConfig:
    """Translate a transformers config object, which has already filled in its family's defaults."""
    family = source.model_type
    check_family(family)
    check = Checks("config")
    sizes = ("vocab_size", "hidden_size", "intermediate_size", "num_attention_heads", "num_key_value_heads")
    for name in sizes:
        check.integer(name, getattr(source, name), 1, 2**24)
    check.integer("num_hidden_layers", source.num_hidden_layers, 1, MAX_LAYERS)
    check.integer("max_position_embeddings", source.max_position_embeddings, 1)
    check.number("rms_norm_eps", source.rms_norm_eps, 0)
    heads, kv_heads = source.num_attention_heads, source.num_key_value_heads
    head_dim = getattr(source, "head_dim", None) or source.hidden_size // heads
    if head_dim % 2 or not 2 <= head_dim <= MAX_HEAD_DIM:
        check.fail("head_dim", f"be even and at most {MAX_HEAD_DIM}", head_dim)
    if heads % kv_heads:
        check.fail("num_attention_heads", f"be a multiple of num_key_value_heads, {kv_heads}", heads)
    if source.hidden_act not in ("silu", "swish"):
        check.fail("hidden_act", "be silu", repr(source.hidden_act))
    if getattr(source, "quantization_config", None):
        raise ValueError("config: quantised checkpoints (quantization_config) are not supported; GGUF is")
    if not getattr(source, "is_causal", True):
        raise ValueError("config: bidirectional attention (is_causal=false) is not supported")

    rotary = read_rotary(source, head_dim)
    attention_bias = family in ("llama", "qwen3") and bool(source.attention_bias)
    return ModelConfig(
        vocabulary=source.vocab_size,
        width=source.hidden_size,
        hidden=source.intermediate_size,
        heads=heads,
        kv_heads=kv_heads,
        head_dim=head_dim,
        windows=_windows(source, check),
        context=min(rotary.context, MAX_POSITIONS),
        eps=float(source.rms_norm_eps),
        rotary=rotary,
        tied=bool(source.tie_word_embeddings),
        qkv_bias=attention_bias or family == "qwen2",  # Qwen2 has them without a flag
        out_bias=attention_bias,
        mlp_bias=family == "llama" and bool(source.mlp_bias),
        qk_norm=family == "qwen3",
    )


def _windows(source: Any, check: Checks) -> tuple[int, ...]:
    window = None if source.model_type == "llama" else source.sliding_window
    if window is None:
        return (MAX_POSITIONS,) * source.num_hidden_layers
    check.integer("sliding_window", window, 1)
    kinds = getattr(source, "layer_types", None) or ["sliding_attention"] * source.num_hidden_layers
    by_kind = {"sliding_attention": min(window, MAX_POSITIONS), "full_attention": MAX_POSITIONS}
    if len(kinds) != source.num_hidden_layers or not set(kinds) <= set(by_kind):
        check.fail("layer_types", f"give one of {', '.join(by_kind)} for each layer", kinds)
    return tuple(by_kind[kind] for kind in kinds)
