"""A quantised matrix as a checkpoint stores it, and its conversion to our layout."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from fusewright.llm.loader.checkpoint import LazyQuantized
from fusewright.ops.quantized_linear import QuantizedWeight, reference
from fusewright.ops.quantized_linear.format import BLOCK_SIZE, Format, Layout
from fusewright.runtime.layout import cdiv

SCALE_TYPES = {dtype: name for name, dtype in reference.SCALE_DTYPES.items()}


@dataclass(frozen=True)
class StoredMatrix:
    """weight = scale · (value(code) − zero), with a scale for each block of rows and columns."""

    name: str
    shape: tuple[int, int]
    bits: int
    values: str  # as in `Format`
    codes: Callable[[torch.device], Tensor]  # reads them onto a device, as uint8 in the matrix's shape
    scales: Tensor
    block: tuple[int, int]
    zeros: Tensor | int = 0  # for all, or in the shape of the scales
    g_idx: Tensor | None = None  # each column's column of scales, if they are not in order

    @cached_property
    def order(self) -> Tensor | None:
        """With act-order, the columns sorted by their group. None unless that gives whole groups."""
        if self.g_idx is None:
            return None
        groups, order = self.g_idx.sort(stable=True)
        in_order = torch.arange(len(groups), device=groups.device) // self.block[1]
        return order.int() if torch.equal(groups, in_order) else None

    @cached_property
    def group(self) -> int | None:
        """The largest group of our layout that has one scale, if there is any."""
        columns, width = self.shape[1], self.block[1]
        if (self.g_idx is not None and self.order is None) or (width < columns and width % 16):
            return None
        if width >= columns:
            return cdiv(columns, BLOCK_SIZE) * BLOCK_SIZE
        return 16 if width % BLOCK_SIZE else width

    @property
    def irregularity(self) -> str:
        if self.block[1] % 16:
            return f"their groups have {self.block[1]} weights, which is no multiple of 16"
        return "g_idx gives their groups unequal sizes"

    def to_weight(self) -> LazyQuantized | Tensor:
        if self.group is None:
            return self._widened()
        format = Format(self.bits, self.group, values=self.values, scale_type=SCALE_TYPES[self.scales.dtype])
        if isinstance(self.zeros, int):
            format = format._replace(zero=self.zeros)
        else:
            format = format._replace(zero_points=True)
        return LazyQuantized(self.shape, format, lambda device: self._pack(format, device), self.order)

    def _qparams(self, device: torch.device, dtype: torch.dtype) -> Callable[[slice, Tensor], Tensor]:
        """A function that gives the scales, and any zero points, at some rows and columns of scales."""
        parts = [self.scales] if isinstance(self.zeros, int) else [self.scales, self.zeros]
        blocks = torch.stack([part.to(device, dtype) for part in parts], 2)
        block_of_row = torch.arange(self.shape[0], device=device) // self.block[0]
        return lambda rows, columns: blocks[block_of_row[rows, None], columns]

    def _pack(self, format: Format, device: torch.device) -> QuantizedWeight:
        (N, K), codes = self.shape, self.codes(device)
        if self.order is not None:
            codes = codes.index_select(1, self.order.to(device))
        qparams = self._qparams(device, self.scales.dtype)
        starts = torch.arange(0, K, format.group, device=device)
        data = torch.empty(N, Layout.of(format, K).words, dtype=torch.int32, device=device)
        for rows in reference.row_chunks(N, K // 4, device):
            data[rows] = reference.pack(format, codes[rows], qparams(rows, starts // self.block[1]))
        return QuantizedWeight(data, K, format)

    def _widened(self) -> Tensor:
        (N, K), cpu = self.shape, torch.device("cpu")
        codes, qparams = self.codes(cpu), self._qparams(cpu, torch.float32)
        columns = torch.arange(K, device=cpu) // self.block[1] if self.g_idx is None else self.g_idx
        dtype = torch.float16 if self.scales.dtype == torch.float16 else torch.bfloat16
        weight = torch.empty(N, K, dtype=dtype, device=cpu)
        for rows in reference.row_chunks(N, K, cpu):
            scales, *zeros = qparams(rows, columns).unbind(2)
            values = reference.code_values(codes[rows], Format(self.bits, K, values=self.values))
            weight[rows] = values.sub_(zeros[0] if zeros else self.zeros).mul_(scales)
        return weight
