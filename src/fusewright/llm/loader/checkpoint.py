"""An opened checkpoint, whatever its source."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate, pairwise
from typing import Any

import torch
from torch import Tensor

from fusewright.llm.loader.lora import LazyMerged
from fusewright.llm.models.family import Family
from fusewright.llm.models.spec import ModelSpec
from fusewright.ops.quantized_linear import QuantizedWeight, dequantize
from fusewright.ops.quantized_linear.format import Format, Layout


@dataclass(frozen=True)
class LazyQuantized:
    """A quantised matrix that is packed only when it is moved to its device, and on that device.

    A layer's experts have the shape `[experts, out, in]`, and are packed as one matrix.
    """

    shape: tuple[int, ...]
    format: Format
    pack: Callable[[torch.device], QuantizedWeight]
    order: Tensor | None = None  # with act-order, which of its columns each packed column is

    @property
    def nbytes(self) -> int:
        return 4 * math.prod(self.shape[:-1]) * Layout.of(self.format, self.shape[-1]).words

    def __getitem__(self, rows: slice | Tensor) -> "LazyQuantized":
        """It packs the whole matrix, and keeps its part."""

        def pack(device: torch.device) -> QuantizedWeight:
            whole = self.pack(device)
            return replace(whole, data=whole.data[rows].clone())

        height = len(rows if isinstance(rows, Tensor) else range(self.shape[0])[rows])
        return replace(self, shape=(height, self.shape[1]), pack=pack)

    def split(self, sizes: Sequence[int]) -> list["LazyQuantized"]:
        return [self[start:end] for start, end in pairwise((0, *accumulate(sizes)))]

    def widen(self, device: torch.device, dtype: torch.dtype) -> Tensor:
        matrix = dequantize(self.pack(device), dtype)
        return matrix if self.order is None else matrix[:, self.order.argsort()]


@dataclass(frozen=True)
class LazyStack:
    """One projection of a layer's experts, unquantised. They are copied together only on their device."""

    parts: Tensor | Sequence[Tensor | LazyQuantized | LazyMerged]  # quantised ones are widened
    dtype: torch.dtype

    @property
    def shape(self) -> tuple[int, ...]:
        return len(self.parts), *self.parts[0].shape

    @property
    def is_mixed(self) -> bool:
        return not isinstance(self.parts, Tensor) and any(isinstance(p, LazyQuantized) for p in self.parts)

    def __getitem__(self, index: int) -> Tensor | QuantizedWeight | LazyMerged:
        part = self.parts[index]
        return part.pack(torch.device("cpu")) if isinstance(part, LazyQuantized) else part

    def stack(self, device: torch.device, dtype: torch.dtype) -> Tensor:
        return write_to(torch.empty(self.shape, dtype=dtype, device=device), self)


def write_to(out: Tensor, weight: Tensor | LazyQuantized | LazyMerged | LazyStack) -> Tensor:
    """Fill `out` with the weight's values."""
    if isinstance(weight, LazyMerged):
        return weight.write_to(out)
    if isinstance(weight, LazyQuantized):
        return out.copy_(weight.widen(out.device, out.dtype))
    if isinstance(weight, Tensor):
        return out.copy_(weight.detach())
    for matrix, part in zip(out, weight.parts, strict=True):
        write_to(matrix, part)
    return out


StateDict = Mapping[str, Any]  # by transformers' names: tensors, or the lazy kinds above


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
    has_adapter: bool = False

    @property
    def may_be_shared(self) -> bool:
        """An adapted model is copied whole, so that it never mixes the weights of two training steps."""
        return self.in_memory and not self.has_adapter
