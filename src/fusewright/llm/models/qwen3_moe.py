"""Qwen3's mixtures of experts, such as Qwen3-30B-A3B."""

from dataclasses import replace
from typing import Any

from fusewright.llm.models import dense, moe, qwen3
from fusewright.llm.models.family import Family, GGUFLayout
from fusewright.llm.models.hparams import HParams
from fusewright.llm.models.spec import ModelSpec


def build_spec(config: Any) -> ModelSpec:
    spec, step = qwen3.build_spec(config), dense.size(config, "decoder_sparse_step")
    experts = moe.moe_spec(config, activation=dense.activation(config), renormalize=config.norm_topk_prob)
    layers = (
        layer if (i + 1) % step or i in config.mlp_only_layers else replace(layer, mlp=experts)
        for i, layer in enumerate(spec.layers)
    )
    return replace(spec, layers=tuple(layers))


def read_spec(file: HParams) -> ModelSpec:
    """No key says whether the weights are renormalised. llama.cpp always does it."""
    return build_spec(file.config(**moe.read_sizes(file), norm_topk_prob=True))


FAMILY = Family(
    "qwen3_moe",
    "Qwen3MoeForCausalLM",
    build_spec,
    dense.HF_NAMES | moe.HF_NAMES,
    GGUFLayout("qwen3moe", dense.GGUF_NAMES | moe.GGUF_NAMES, read_spec, fused=moe.GGUF_FUSED),
    title="Qwen3 MoE",
)
