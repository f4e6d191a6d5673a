"""An opened checkpoint, whatever its source."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch

from fusewright.llm.models.family import Family
from fusewright.llm.models.spec import ModelSpec
from fusewright.ops.quantized_linear import QuantizedWeight
from fusewright.ops.quantized_linear.format import Format, Layout


@dataclass(frozen=True)
class LazyQuantized:
    """A quantised matrix that is packed only when it is moved to its device, and on that device."""

    shape: tuple[int, ...]
    format: Format
    pack: Callable[[torch.device], QuantizedWeight]

    @property
    def nbytes(self) -> int:
        return 4 * self.shape[0] * Layout.of(self.format, self.shape[1]).words

    def split(self, sizes: Sequence[int]) -> list["LazyQuantized"]:
        """Into runs of rows, like a tensor. Each packs the whole matrix, and keeps its part."""

        def pack(index: int, device: torch.device) -> QuantizedWeight:
            whole = self.pack(device)
            return replace(whole, data=whole.data.split(list(sizes))[index].clone())

        return [
            LazyQuantized((rows, self.shape[1]), self.format, partial(pack, index))
            for index, rows in enumerate(sizes)
        ]


StateDict = Mapping[str, Any]  # by transformers' names: tensors, or `LazyQuantized` matrices


@dataclass(frozen=True)
class Checkpoint:
    family: Family
    spec: ModelSpec
    generation_config: Mapping[str, Any]
    generation_config_source: str  # for messages: its file, or a description
    open_tensors: Callable[[], StateDict]  # may download, so it is called last
    open_tokenizer: Callable[[], Any]
    open_mtp: Callable[[], StateDict]  # the MTP head's tensors, if it has any
    in_memory: bool = False
