"""Low-rank updates, and matrices that take them on the way to their device."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import accumulate, pairwise

import torch
from torch import Tensor

from fusewright.ops.quantized_linear.reference import row_chunks


@dataclass(frozen=True)
class LoRA:
    """Adds `scale · b @ a` to a matrix."""

    a: Tensor  # [rank, columns]
    b: Tensor  # [rows, rank]
    scale: float
    magnitude: Tensor | None = None  # DoRA's norm for each row, or in an embedding for each column
    bias: Tensor | None = None  # is scaled too
    is_embedding: bool = False
    column_scale: Tensor | None = None  # what an embedding's `magnitude` comes to; see `for_base`

    def for_base(self, base: Tensor) -> "LoRA":
        """Ready to be cut into rows. The norms of columns need all of them, so they are taken now."""
        if self.magnitude is None or not self.is_embedding:
            return self
        plain = LazyMerged(base, base.dtype, [replace(self, magnitude=None)])
        chunks = row_chunks(len(base), base.shape[1], base.device)
        squares = torch.stack(
            [plain[rows].merge(base.device, torch.float32).square().sum(0) for rows in chunks]
        )
        scale = self.magnitude.detach().to(squares) / squares.sum(0).sqrt()
        return replace(self, magnitude=None, column_scale=scale)

    def __getitem__(self, rows: slice) -> "LoRA":
        return replace(
            self, b=self.b[rows], magnitude=None if self.magnitude is None else self.magnitude[rows]
        )

    def add_to(self, matrix: Tensor) -> Tensor:
        """In place, which also keeps it out of a caller's autocast."""
        return matrix.addmm_(self.b.detach().to(matrix), self.a.detach().to(matrix), alpha=self.scale)


@dataclass(frozen=True)
class LazyMerged:
    """A matrix and its updates. They are summed in float32, a chunk of rows at a time, and rounded once."""

    base: Tensor
    dtype: torch.dtype  # the checkpoint's
    updates: Sequence[LoRA] = ()

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.base.shape)

    def __getitem__(self, rows: slice) -> "LazyMerged":
        return LazyMerged(self.base[rows], self.dtype, [update[rows] for update in self.updates])

    def split(self, sizes: Sequence[int]) -> list["LazyMerged"]:
        return [self[start:end] for start, end in pairwise((0, *accumulate(sizes)))]

    def merge(self, device: torch.device, dtype: torch.dtype) -> Tensor:
        return self.write_to(torch.empty(self.shape, dtype=dtype, device=device))

    def write_to(self, out: Tensor) -> Tensor:
        wide = torch.promote_types(out.dtype, torch.float32)
        for rows in row_chunks(len(out), out.shape[1], out.device):
            out[rows] = self[rows]._sum(out.device, wide)
        return out

    def _sum(self, device: torch.device, dtype: torch.dtype) -> Tensor:
        base = self.base.detach().to(device)
        total = base.to(dtype, copy=True)
        for update in self.updates:
            update.add_to(total)
            if update.magnitude is not None:
                norms = update.add_to(base.to(dtype, copy=True)).norm(dim=1)  # as if it were the only one
                total *= (update.magnitude.detach().to(total) / norms)[:, None]
            if update.column_scale is not None:
                total *= update.column_scale.to(total)
        return total
