"""Sums over some dimensions, in a fixed order."""

import math
from itertools import groupby

from fusewright.runtime.layout import cdiv, next_power_of_2
from fusewright.webgpu.data import Data
from fusewright.webgpu.tensor import Shape, Tensor

PER_THREAD = 32


class Sums(Data):
    def _sum(
        self, x: Tensor, outer: int, count: int, inner: int, *, term: str = "value", factor: float = 1.0
    ) -> Tensor:
        """`x` as `[outer, count, inner]`, summed to `[outer, inner]`. The `term` may also be its "square"."""
        columns = min(next_power_of_2(inner), 32)
        parts = max(cdiv(count, 256 // columns * PER_THREAD), 1)
        out = self.empty((outer, parts, inner))
        numbers = {"count": count, "inner": inner, "parts": parts, "factor": factor if parts == 1 else 1.0}
        groups = outer * parts * cdiv(inner, columns)
        self.run(
            "sum", groups, {"x": x}, {"out": out}, numbers, COLUMNS=columns, PER_THREAD=PER_THREAD, TERM=term
        )
        return out.reshape(outer, inner) if parts == 1 else self._sum(out, outer, parts, inner, factor=factor)

    def _total(self, x: Tensor, *, term: str = "value", factor: float = 1.0) -> Tensor:
        return self._sum(x, 1, x.size, 1, term=term, factor=factor).reshape()

    def _sum_to(self, x: Tensor, shape: Shape) -> Tensor:
        """Undo a broadcast from `shape`."""
        wanted, outer, sizes = (1,) * (x.ndim - len(shape)) + shape, 1, x.shape
        for summed, run in groupby(range(len(sizes)), lambda dim: wanted[dim] == 1):
            dims = list(run)
            count = math.prod(sizes[dims[0] : dims[-1] + 1])
            if not summed:
                outer *= count
            elif count != 1:
                x = self._sum(x, outer, count, math.prod(sizes[dims[-1] + 1 :]))
        return x.reshape(shape)
