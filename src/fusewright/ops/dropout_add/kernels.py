"""out = residual + dropout(y)

The mask is computed from the seed (see `reference`) and never stored. Float32 until the store.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from fusewright.ops.common.hashing.kernels import STEP, mix
from fusewright.ops.dropout_add import reference
from fusewright.runtime.allocation import allocator
from fusewright.runtime.language import Block, Pointer, Scalar, block_indices
from fusewright.runtime.launch import Launch
from fusewright.runtime.layout import cdiv, clamp, matrix_shape, next_power_of_2
from fusewright.runtime.op import Function


@triton.jit
def drop(y: Block, seed: Pointer, rows: Block, columns: Block, threshold: Scalar, scale: Scalar) -> Block:
    """Dropout of the tile that lies at these int64 rows and these columns."""
    return tl.where(is_kept(row_keys(seed, rows)[:, None], columns[None, :], threshold), y * scale, 0.0)


@triton.jit
def row_keys(seed: Pointer, rows: Block) -> Block:
    key = tl.load(seed)
    return mix(mix((rows ^ key).to(tl.uint32)) + ((key >> 32) + (rows >> 32)).to(tl.uint32))


@triton.jit
def is_kept(keys: Block, columns: Block, threshold: Scalar) -> Block:
    return (mix(keys + columns.to(tl.uint32) * STEP) >> 8).to(tl.int32) >= threshold


@triton.jit(do_not_specialize=["rows", "threshold"])
def dropout_add_kernel(
    y: Pointer, residual: Pointer, seed: Pointer, out: Pointer, rows: Scalar, threshold: Scalar,
    scale: Scalar, WIDTH: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    across = tl.cdiv(WIDTH, COLUMNS)
    m, n = block_indices(tl.program_id(0) // across, ROWS), block_indices(tl.program_id(0) % across, COLUMNS)
    place, inside = m[:, None] * WIDTH + n[None, :], (m < rows)[:, None] & (n < WIDTH)[None, :]
    total = tl.load(y + place, mask=inside).to(tl.float32)
    if seed is not None:
        total = drop(total, seed, m, n, threshold, scale)
    if residual is not None:
        total += tl.load(residual + place, mask=inside)
    tl.store(out + place, total, mask=inside)


def plan(y: Tensor, residual: Tensor | None, _: Tensor | None, p: float) -> Function:
    rows, width = matrix_shape(y)
    columns = clamp(next_power_of_2(width), 8, 256)
    threshold, scale = reference.threshold_and_scale(p)
    launch = Launch(
        dropout_add_kernel,
        (cdiv(rows, 2048 // columns) * cdiv(width, columns),),
        y.device,
        rows=rows,
        threshold=threshold,
        scale=scale,
        WIDTH=width,
        ROWS=2048 // columns,
        COLUMNS=columns,
    )
    dtype = y.dtype if residual is None else torch.promote_types(y.dtype, residual.dtype)
    new_out = allocator(y.shape, dtype, y.device)

    def run(y: Tensor, residual: Tensor | None, seed: Tensor | None, _: float) -> Tensor:
        out = new_out()
        launch(y.contiguous(), None if residual is None else residual.contiguous(), seed, out)
        return out

    return run
