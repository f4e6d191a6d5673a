"""What a family's file declares."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from fusewright.llm.models.spec import ModelSpec

# From the role of a module to its name in a checkpoint, in which `{}` stands for the layer's index.
WeightNames = Mapping[str, str]


@dataclass(frozen=True)
class GGUFLayout:
    architecture: str  # the file's `general.architecture`
    names: WeightNames
    permutes_qk: bool = False  # whether the converter interleaves the two halves of each q and k head


@dataclass(frozen=True)
class Family:
    model_type: str  # as in config.json
    architecture: str  # transformers' class
    build_spec: Callable[[Any], ModelSpec]  # from a transformers config; raises for what we cannot run
    names: WeightNames  # in safetensors files and in memory
    gguf: GGUFLayout | None = None
    fused: Mapping[str, tuple[str, ...]] = field(default_factory=dict)  # modules that stack several roles


def translate(name: str, source: WeightNames, target: WeightNames) -> str:
    """A tensor's name in another convention. One that has no role in `source` is left as it is."""
    module, _, kind = name.rpartition(".")
    pattern, indices = re.sub(r"(?<=\.)\d+(?=\.)", "{}", module), re.findall(r"(?<=\.)\d+(?=\.)", module)
    role = next((role for role, known in source.items() if known == pattern), None)
    return name if role is None else f"{target[role].format(*indices)}.{kind}"
