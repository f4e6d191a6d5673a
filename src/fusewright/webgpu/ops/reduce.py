"""Sum reductions. Their order is fixed, so they are deterministic."""

import math
from itertools import groupby

from fusewright.runtime.layout import cdiv, next_power_of_2
from fusewright.webgpu.core import Core
from fusewright.webgpu.tensor import Shape, Tensor

ITEMS_PER_THREAD = 32


def sum_all(core: Core, x: Tensor, *, square: bool = False, scale: float = 1.0) -> Tensor:
    """`scale · Σ x`, or `scale · Σ x²`, as a scalar."""
    return _sum_middle(core, x, 1, x.size, 1, square=square, scale=scale).reshape()


def sum_to_size(core: Core, x: Tensor, shape: Shape, *, copy: bool = False) -> Tensor:
    """Sum over the dimensions along which `shape` was broadcast, as `torch.Tensor.sum_to_size` does.

    If there are none the result is a view of `x`, unless `copy` is set.
    """
    if copy and x.size == math.prod(shape):
        return _sum_middle(core, x, 1, 1, x.size).reshape(shape)
    padded, outer, sizes = (1,) * (x.ndim - len(shape)) + shape, 1, x.shape
    for reduced, adjacent in groupby(range(len(sizes)), lambda dim: padded[dim] == 1):
        dims = list(adjacent)
        count = math.prod(sizes[dims[0] : dims[-1] + 1])
        if not reduced:
            outer *= count
        elif count != 1:
            x = _sum_middle(core, x, outer, count, math.prod(sizes[dims[-1] + 1 :]))
    return x.reshape(shape)


def _sum_middle(
    core: Core, x: Tensor, outer: int, count: int, inner: int, *, square: bool = False, scale: float = 1.0
) -> Tensor:
    """Reduce `x`, viewed as `[outer, count, inner]`, to `[outer, inner]`, in as many passes as it takes."""
    columns = min(next_power_of_2(inner), 32)
    splits = max(cdiv(count, 256 // columns * ITEMS_PER_THREAD), 1)
    out = core.empty((outer, splits, inner))
    core.run(
        "sum",
        outer * splits * cdiv(inner, columns),
        {"x": x},
        {"out": out},
        {"count": count, "inner": inner, "splits": splits, "scale": scale if splits == 1 else 1.0},
        COLUMNS=columns,
        ITEMS_PER_THREAD=ITEMS_PER_THREAD,
        SQUARE=square,
    )
    if splits == 1:
        return out.reshape(outer, inner)
    return _sum_middle(core, out, outer, splits, inner, scale=scale)
