"""LFM2 and LFM2.5: gated short convolutions, with attention in a few layers."""

from typing import Any

from fusewright.llm.models import dense
from fusewright.llm.models.dense import size
from fusewright.llm.models.family import Family, GGUFLayout
from fusewright.llm.models.hparams import HParams
from fusewright.llm.models.spec import MAX_CONV_WIDTH, LayerSpec, MixerSpec, MLPSpec, ModelSpec, ShortConvSpec

HF_NAMES = dense.HF_NAMES | {
    "attention_norm": "model.layers.{}.operator_norm",
    "q_norm": "model.layers.{}.self_attn.q_layernorm",
    "k_norm": "model.layers.{}.self_attn.k_layernorm",
    "out": "model.layers.{}.self_attn.out_proj",
    "conv_in": "model.layers.{}.conv.in_proj",
    "conv": "model.layers.{}.conv.conv",
    "conv_out": "model.layers.{}.conv.out_proj",
    "mlp_norm": "model.layers.{}.ffn_norm",
    "gate": "model.layers.{}.feed_forward.w1",
    "up": "model.layers.{}.feed_forward.w3",
    "down": "model.layers.{}.feed_forward.w2",
    "final_norm": "model.embedding_norm",
}
GGUF_NAMES = dense.GGUF_NAMES | {
    "conv_in": "blk.{}.shortconv.in_proj",
    "conv": "blk.{}.shortconv.conv",
    "conv_out": "blk.{}.shortconv.out_proj",
    "final_norm": "token_embd_norm",
}


def build_spec(config: Any) -> ModelSpec:
    return model_spec(config, MLPSpec(_intermediate_size(config)))


def model_spec(config: Any, mlp: MLPSpec) -> ModelSpec:
    width = size(config, "conv_L_cache", MAX_CONV_WIDTH)
    mixers: dict[str, MixerSpec] = {
        "conv": ShortConvSpec(size(config, "hidden_size"), width, config.conv_bias),
        "full_attention": dense.attention_spec(config, qk_norm=True),
    }
    eps = dense.norm_eps(config, "norm_eps")
    layers = [LayerSpec(mixer, mlp, eps) for mixer in dense.by_layer_type(config, mixers)]
    return dense.model_spec(config, layers)


def _intermediate_size(config: Any) -> int:
    """The config may give the size of an ungated MLP with as many weights."""
    given = size(config, "intermediate_size")
    if not config.block_auto_adjust_ff_dim:
        return given
    if config.block_ffn_dim_multiplier is None:
        return 2 * given // 3
    scaled = int(dense.positive(config, "block_ffn_dim_multiplier") * (2 * given // 3))
    return scaled + -scaled % size(config, "block_multiple_of")


def read_spec(file: HParams) -> ModelSpec:
    return build_spec(read_config(file, block_auto_adjust_ff_dim=False))


def read_config(file: HParams, **more: Any) -> Any:
    kv_heads = file.per_layer("attention.head_count_kv")  # 0 in a convolution layer
    file.require("attention.sliding_window", 0, "0")
    return file.config(
        layer_types=["full_attention" if count else "conv" for count in kv_heads],
        num_key_value_heads=file.shared_by(
            "attention.head_count_kv", (i for i, n in enumerate(kv_heads) if n)
        ),
        conv_L_cache=file.integer("shortconv.l_cache"),
        conv_bias=any(name.endswith(".shortconv.conv.bias") for name in file.tensors),
        norm_eps=file.norm_eps,
        **more,
    )


FAMILY = Family(
    "lfm2",
    "Lfm2ForCausalLM",
    build_spec,
    HF_NAMES,
    GGUFLayout("lfm2", GGUF_NAMES, read_spec),
    title="LFM2, LFM2.5",
    multimodal={"lfm2_vl": "Lfm2VlForConditionalGeneration"},
)
