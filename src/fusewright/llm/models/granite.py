"""Granite: Llama with a multiplier on its embeddings, attention scores, branches and logits."""

from dataclasses import replace
from typing import Any

from fusewright.llm.models import dense, llama
from fusewright.llm.models.dense import positive
from fusewright.llm.models.family import Family, GGUFLayout, unpermute_qk
from fusewright.llm.models.hparams import HParams
from fusewright.llm.models.spec import ModelSpec


def build_spec(config: Any) -> ModelSpec:
    scale, multiplier = positive(config, "attention_multiplier"), positive(config, "residual_multiplier")
    spec = llama.build_spec(config).with_attentions(lambda _, mixer: replace(mixer, scale=scale))
    return replace(
        spec,
        layers=tuple(replace(layer, residual_multiplier=multiplier) for layer in spec.layers),
        embedding_scale=positive(config, "embedding_multiplier"),
        logit_scale=1 / positive(config, "logits_scaling"),
    )


def read_spec(file: HParams) -> ModelSpec:
    file.require("rope.scaling.finetuned", True, "true, since here it turns RoPE on")
    # Granite 4.0's dense models are converted from a hybrid's config, and keep these keys of it.
    file.ignore("expert_shared_feed_forward_length", *(key for key in file.unread if key.startswith("ssm.")))
    config = file.config(
        attention_multiplier=file.number("attention.scale", 0) or file.head_dim**-0.5,
        embedding_multiplier=file.number("embedding_scale", 0) or 1.0,
        residual_multiplier=file.number("residual_scale", 0) or 1.0,
        logits_scaling=file.number("logit_scale"),
    )
    return build_spec(config)


FAMILY = Family(
    "granite",
    "GraniteForCausalLM",
    build_spec,
    dense.HF_NAMES,
    GGUFLayout("granite", dense.GGUF_NAMES, read_spec, unpermute_qk),
    title="Granite 3",
    run_on="granite-3.3-2b-instruct",
)
