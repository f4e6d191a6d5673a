"""Embedding lookup and its gradient."""

import math
from collections.abc import Sequence

from fusewright.runtime.layout import cdiv
from fusewright.webgpu.core import Core
from fusewright.webgpu.ops.data import zeros
from fusewright.webgpu.tensor import Tensor


def embedding(self: Core, input: Tensor, weight: Tensor) -> Tensor:
    """Return the rows of `weight` at the int32 indices `input`. An index out of range gives NaN."""
    self.check("embedding", "input", input, dtypes=("int32",))
    self.check("embedding", "weight", weight, ("rows", "width"), in_parts=True)
    out = self.empty((*input.shape, weight.shape[1]), op="embedding")
    look_up(self, input, weight, out)
    return out


def embedding_backward(self: Core, grad_out: Tensor, input: Tensor, weight: Tensor) -> Tensor:
    """Return the gradient of `embedding` for `weight`."""
    self.check("embedding_backward", "input", input, dtypes=("int32",))
    self.check("embedding_backward", "weight", weight, ("rows", "width"))
    rows, width = weight.shape
    self.check("embedding_backward", "grad_out", grad_out, (*input.shape, width))
    grad_weight = zeros(self, weight.shape)
    self.run(
        "embedding_backward",
        input.size * cdiv(width, 256),
        {"ids": input, "grad": grad_out},
        {"out": grad_weight},
        {"num_tokens": input.size, "rows": rows, "width": width},
        flops=2.0 * min(rows, input.size) * input.size * max(width, 256),
        THREADS=64,
        ALIGNED=width % 4 == 0,
    )
    return grad_weight


def look_up(
    self: Core, ids: Tensor | None, weight: Tensor, out: Tensor, first_row: int = 0, scale: float = 1.0
) -> None:
    """Fill `out` with the dequantised rows of `weight` at `ids`. Low level: nothing is checked.

    Without `ids` it takes the rows from `first_row` on.
    """
    (rows, width), chunk, num_tokens = weight.shape, weight_chunk_size([weight]), math.prod(out.shape[:-1])
    for part_start, part in weight.pieces():
        uniforms = {
            "num_tokens": num_tokens,
            "rows": rows,
            "first_row": first_row,
            "part_start": part_start,
            "part_end": part_start + part.shape[0],
            "scale": float(scale),
        }
        groups, reads = cdiv(num_tokens * cdiv(width, chunk), 64), {"ids": ids, "w": part}
        self.run("embedding", groups, reads, {"out": out}, uniforms, THREADS=64, WIDTH=width, CHUNK=chunk)


def weight_chunk_size(weights: Sequence[Tensor]) -> int:
    """The columns that a thread loads at once in `common/weights.wgsl`: a whole block if any is quantised."""
    return 8 if all(weight.is_plain for weight in weights) else 32
