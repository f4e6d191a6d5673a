"""The model families, as their differences from Llama."""

from typing import Literal, NamedTuple


class Family(NamedTuple):
    """Strings that are not `class_prefix` or a signature name a module's children or attributes."""

    class_prefix: str
    text_infix: str = ""  # in the names of the attention, MLP and layer classes
    norm_offset: float = 0.0  # added to a norm's weight
    norm_promotes: bool = True  # whether a norm's output takes the dtype of a wider weight

    attention_signature: str = "hidden_states position_embeddings attention_mask {cache}"
    qkv: tuple[str, ...] = ("q_proj", "k_proj", "v_proj")
    o_proj: str = "o_proj"
    qk_norms: tuple[str, str] | None = None
    joint_qk_norms: tuple[str, str] | None = None  # over all heads together
    window_source: Literal["config", "module"] | None = None  # which has the `sliding_window` attribute
    output_gate: bool = False  # `q_proj` holds each head's query and then its gate
    scales_queries: bool = False  # by their position
    shares_kv: bool = False  # late layers reuse the keys and values of earlier ones
    sinks: bool = False
    half_width_rope: bool = False  # `cos` and `sin` have one column for each pair of channels

    mlp_signature: str = "x"
    mlp_projections: tuple[str, ...] = ("gate_proj", "up_proj", "down_proj")  # none if all MLPs are experts
    act_fn: str | None = "act_fn"  # None if SiLU is built in

    layer_signature: str = "hidden_states attention_mask position_ids {cache} use_cache position_embeddings"
    # Of attention, and of the MLP. A layer without them has nothing to fuse with its residuals.
    pre_norms: tuple[str, ...] = ("input_layernorm", "post_attention_layernorm")
    post_modules: tuple[str, str] | None = None  # applied to their outputs
    mlp: str = "mlp"
    scales_branches: bool = False  # by the layer's `residual_multiplier`
    scales_output: bool = False  # by its `layer_scalar`

    experts: str | None = None  # these three are the ends of class names
    gated_delta: str | None = None
    short_conv: str | None = None


_QK_NORMS = ("q_norm", "k_norm")
_LAYER = "position_embeddings attention_mask position_ids {cache}"
_GEMMA3 = Family(
    "Gemma3",
    norm_offset=1.0,
    norm_promotes=False,
    qk_norms=_QK_NORMS,
    window_source="module",
    layer_signature=f"hidden_states {_LAYER}",
    pre_norms=("input_layernorm", "pre_feedforward_layernorm"),
    post_modules=("post_attention_layernorm", "post_feedforward_layernorm"),
)
_GEMMA4 = _GEMMA3._replace(
    text_infix="Text",
    norm_offset=0.0,
    attention_signature="hidden_states position_embeddings attention_mask shared_kv_states {cache}",
    shares_kv=True,
    scales_output=True,
)
_QWEN3_5 = Family(
    "Qwen3_5",
    norm_offset=1.0,
    norm_promotes=False,
    qk_norms=_QK_NORMS,
    output_gate=True,
    layer_signature=f"hidden_states {_LAYER}",
    gated_delta="GatedDeltaNet",
)
_LFM2 = Family(
    "Lfm2",
    o_proj="out_proj",
    qk_norms=("q_layernorm", "k_layernorm"),
    mlp_projections=("w1", "w3", "w2"),
    act_fn=None,
    layer_signature=f"hidden_states {_LAYER}",
    pre_norms=("operator_norm", "ffn_norm"),
    mlp="feed_forward",
    short_conv="ShortConv",
)

# By the text model's `model_type`.
FAMILIES = {
    "llama": Family("Llama"),
    "mistral": Family("Mistral", window_source="config"),
    "ministral3": Family(
        "Ministral3",
        attention_signature="hidden_states position_embeddings attention_mask position_ids {cache}",
        window_source="config",
        scales_queries=True,
    ),
    "qwen2": Family("Qwen2", window_source="module"),
    "qwen3": Family("Qwen3", qk_norms=_QK_NORMS, window_source="module"),
    "qwen3_moe": Family("Qwen3Moe", qk_norms=_QK_NORMS, window_source="module", experts="Experts"),
    "qwen3_5_text": _QWEN3_5,
    "qwen3_5_moe_text": _QWEN3_5._replace(class_prefix="Qwen3_5Moe", experts="Experts"),
    "gemma3_text": _GEMMA3,
    "gemma4_text": _GEMMA4._replace(
        class_prefix="Gemma4",
        layer_signature=f"hidden_states per_layer_input shared_kv_states {_LAYER}",
        experts="TextExperts",
    ),
    "gemma4_unified_text": _GEMMA4._replace(
        class_prefix="Gemma4Unified", layer_signature=f"hidden_states shared_kv_states {_LAYER}"
    ),
    "lfm2": _LFM2,
    "lfm2_moe": _LFM2._replace(class_prefix="Lfm2Moe", experts="Experts"),
    "phi3": Family(
        "Phi3",
        qkv=("qkv_proj",),
        window_source="config",
        mlp_signature="hidden_states",
        mlp_projections=("gate_up_proj", "down_proj"),
        act_fn="activation_fn",
        post_modules=("resid_attn_dropout", "resid_mlp_dropout"),
    ),
    "smollm3": Family("SmolLM3", window_source="module"),
    "granite": Family("Granite", scales_branches=True),
    "olmo2": Family("Olmo2", norm_promotes=False, joint_qk_norms=_QK_NORMS, pre_norms=()),
    "gpt_oss": Family(
        "GptOss",
        norm_promotes=False,
        window_source="module",
        sinks=True,
        half_width_rope=True,
        mlp_projections=(),
        experts="Experts",
    ),
    "deepseek_v4": Family("DeepseekV4", norm_promotes=False),
}
# The multimodal models around them, with their class prefixes.
WRAPPERS = {
    "gemma3": "Gemma3",
    "gemma4": "Gemma4",
    "gemma4_unified": "Gemma4Unified",
    "lfm2_vl": "Lfm2Vl",
    "mistral3": "Mistral3",
    "qwen3_5": "Qwen3_5",
    "qwen3_5_moe": "Qwen3_5Moe",
}
WRAPPERS_THAT_BUILD_MASKS = ("gemma3", "gemma4", "gemma4_unified")
