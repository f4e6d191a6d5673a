"""What a family's file declares."""

import re
from collections.abc import Callable, Mapping
from dataclasses import KW_ONLY, dataclass, field
from typing import Any

import torch
from torch import Tensor

from fusewright.llm.models.hparams import HParams
from fusewright.llm.models.spec import AttentionSpec, MixerSpec, ModelSpec

# From the role of a module to its name in a checkpoint, in which `{}` stands for the layer's index.
# In safetensors an MTP head has names of its own, under `mtp_` and the role. In GGUF it is one more block.
WeightNames = Mapping[str, str]


@dataclass(frozen=True)
class Restore:
    """How to undo what llama.cpp's converter did to a tensor."""

    rows: Tensor | None = None  # where the file has each of our rows
    columns: Tensor | None = None
    values: Callable[[Tensor], Tensor] | None = None  # only for vectors, which are never quantised


def unpermute_qk(role: str, mixer: MixerSpec) -> Restore:
    """The file puts the two channels that RoPE rotates together side by side."""
    if role not in ("q", "k") or not isinstance(mixer, AttentionSpec):
        return Restore()
    rows = torch.arange(mixer.q_size if role == "q" else mixer.kv_size)
    return Restore(rows.view(-1, mixer.head_dim // 2, 2).transpose(1, 2).flatten())


def unshift_norm(role: str, mixer: MixerSpec) -> Restore:
    """The file has 1 + w, which would lose most of w's digits in 16 bits."""
    return Restore(values=lambda scale: scale.float() - 1) if role.endswith("norm") else Restore()


@dataclass(frozen=True)
class GGUFLayout:
    architecture: str  # the file's `general.architecture`
    names: WeightNames  # roles with one name are stacked in that tensor
    read_spec: Callable[[HParams], ModelSpec] | None = None  # if it has more than Llama's keys
    restore: Callable[[str, MixerSpec], Restore] = lambda role, mixer: Restore()
    # The stacked tensors that some files have instead. Any may have one for q, k and v.
    fused: WeightNames = field(default_factory=dict)

    @property
    def fused_names(self) -> WeightNames:
        return {**self.names, **dict.fromkeys("qkv", "blk.{}.attn_qkv"), **self.fused}


@dataclass(frozen=True)
class Family:
    model_type: str  # as in config.json
    architecture: str  # transformers' class
    build_spec: Callable[[Any], ModelSpec]  # from a transformers config; raises for what we cannot run
    names: WeightNames  # in safetensors files and in memory
    gguf: GGUFLayout
    _: KW_ONLY
    title: str  # the models that have this architecture
    run_on: str | None = None  # published weights on which it has been compared with transformers
    multimodal: Mapping[str, str] = field(default_factory=dict)  # model types that contain it, and classes
    fused: Mapping[str, tuple[str, ...]] = field(default_factory=dict)  # modules that stack several roles
    ignored: tuple[str, ...] = ()  # prefixes of published weights that generation does not need
    per_layer_settings: tuple[str, ...] = ()  # that `per_layer_config` may override
    overflows_float16: bool = False  # its activations do
    interleaves_experts: bool = False  # its stacked experts are transposed, and gate and up alternate

    @property
    def may_have_mtp(self) -> bool:
        return "mtp_fc" in self.names


def translate(name: str, source: WeightNames, target: WeightNames) -> str:
    """A tensor's name in another convention. One that has no role in `source` is left as it is."""
    module, _, kind = name.rpartition(".")
    pattern, indices = re.sub(r"(?<=\.)\d+(?=\.)", "{}", module), re.findall(r"(?<=\.)\d+(?=\.)", module)
    role = next((role for role, known in source.items() if known == pattern), None)
    return name if role is None else f"{target[role].format(*indices)}.{kind}"
