"""OLMo 2: a norm after each branch and none before it, and QK norms over all heads together."""

from dataclasses import replace
from typing import Any

from fusewright.llm.models import dense
from fusewright.llm.models.family import Family, GGUFLayout
from fusewright.llm.models.hparams import HParams
from fusewright.llm.models.spec import ModelSpec

HF_NAMES = dense.HF_NAMES | dense.HF_POST_NORMS
GGUF_NAMES = dense.GGUF_NAMES | dense.GGUF_POST_NORMS


def build_spec(config: Any) -> ModelSpec:
    bias = config.attention_bias
    spec = dense.dense_spec(config, qkv_bias=bias, out_bias=bias, joint_qk_norm=True)
    layers = (replace(layer, pre_norms=False, post_norms=True) for layer in spec.layers)
    return replace(spec, layers=tuple(layers))


def read_spec(file: HParams) -> ModelSpec:
    file.require("attention.sliding_window", 0, "0: OLMo 3, which shares this architecture, is not supported")
    return build_spec(file.config())


GGUF = GGUFLayout("olmo2", GGUF_NAMES, read_spec)
FAMILY = Family(
    "olmo2", "Olmo2ForCausalLM", build_spec, HF_NAMES, GGUF, title="OLMo 2", run_on="OLMo-2-0425-1B-Instruct"
)
