"""Top-k selection without sorting the row."""

import math

from fusewright.runtime.checks import Checks
from fusewright.runtime.layout import cdiv
from fusewright.webgpu.core import Core
from fusewright.webgpu.tensor import Tensor

MAX_WIDTH = 2**24  # the shaders count elements in float32
CHUNK = 32  # elements per maximum in `chunk_max`


def top_k(self: Core, x: Tensor, k: int) -> tuple[Tensor, Tensor]:
    """Return the `k` largest values of the last dimension, descending, and their int32 indices.

    Its time grows with k².
    """
    self.check("top_k", "x", x, least_dims=1)
    *leading, width = x.shape
    Checks("top_k").integer("the last dimension of x", width, 0, MAX_WIDTH)
    Checks("top_k").integer("k", k, 0, width)
    values, indices, selected = (
        self.empty((*leading, int(k)), dtype, "top_k") for dtype in ("float32", "int32", "int32")
    )
    if values.size:
        uniforms, aligned = {"width": width, "k": int(k)}, width % 4 == 0
        self.run(
            "top_k",
            math.prod(leading),
            {"x": x, "maxima": chunk_max(self, x)},
            {"selected": selected},
            uniforms,
            flops=200.0 * x.size,
            ALIGNED=aligned,
        )
        self.run(
            "top_k_sort",
            cdiv(values.size, 256),
            {"x": x, "selected": selected},
            {"values": values, "indices": indices},
            uniforms | {"count": values.size},
            flops=50.0 * k * values.size,
            ALIGNED=aligned,
        )
    return values, indices


def chunk_max(core: Core, x: Tensor, masks: Tensor | None = None) -> Tensor:
    """The largest sort key in each chunk of each row, after any `masks` have been applied to `x`."""
    width = x.shape[-1]
    maxima = core.empty((x.size // width, cdiv(width, CHUNK)), "int32")
    core.run(
        "chunk_max",
        cdiv(maxima.size, 64),
        {"x": x} if masks is None else {"masks": masks},
        {"maxima": maxima} if masks is None else {"maxima": maxima, "x": x},
        {"width": width, "total_chunks": maxima.size},
        THREADS=64,
        ALIGNED=width % 4 == 0,
    )
    return maxima
