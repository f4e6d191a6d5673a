"""SmolLM3: Llama with no RoPE in every fourth layer."""

from dataclasses import replace
from typing import Any

from fusewright.llm.models import dense
from fusewright.llm.models.family import Family, GGUFLayout, unpermute_qk
from fusewright.llm.models.spec import ModelSpec, RopeSpec


def build_spec(config: Any) -> ModelSpec:
    bias, has_rope = config.attention_bias, config.no_rope_layers  # in spite of its name, 1 means RoPE
    spec = dense.dense_spec(
        config, sliding_window=config.sliding_window, qkv_bias=bias, out_bias=bias, mlp_bias=config.mlp_bias
    )
    if len(has_rope) < len(spec.layers):
        dense.check.fail("no_rope_layers", "have an entry for each layer", has_rope)
    no_rope = RopeSpec((0.0,) * len(spec.ropes[0].inv_freq))
    return spec.with_attentions(lambda i, mixer: mixer if has_rope[i] else replace(mixer, rope=no_rope))


# No key says which layers lack RoPE. llama.cpp and the config's default agree on every fourth.
GGUF = GGUFLayout("smollm3", dense.GGUF_NAMES, restore=unpermute_qk)
FAMILY = Family(
    "smollm3", "SmolLM3ForCausalLM", build_spec, dense.HF_NAMES, GGUF, title="SmolLM3", run_on="SmolLM3-3B"
)
