"""out = residual + dropout(y)

The mask is computed from the seed (see `reference`) and never stored. The arithmetic is in float32.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from fusewright.ops.common.hashing.kernels import GOLDEN_RATIO, fmix32
from fusewright.ops.dropout_add import reference
from fusewright.runtime.allocation import allocator
from fusewright.runtime.language import Block, Pointer, Scalar, block_indices
from fusewright.runtime.launch import Launch
from fusewright.runtime.layout import cdiv, clamp, matrix_shape, next_power_of_2
from fusewright.runtime.op import Function


@triton.jit
def apply_dropout(
    y: Block, seed: Pointer, rows: Block, cols: Block, threshold: Scalar, scale: Scalar
) -> Block:
    """Dropout on a tile, given its global row (int64) and column indices."""
    return tl.where(keep_mask(row_keys(seed, rows)[:, None], cols[None, :], threshold), y * scale, 0.0)


@triton.jit
def row_keys(seed: Pointer, rows: Block) -> Block:
    key = tl.load(seed)
    return fmix32(fmix32((rows ^ key).to(tl.uint32)) + ((key >> 32) + (rows >> 32)).to(tl.uint32))


@triton.jit
def keep_mask(keys: Block, cols: Block, threshold: Scalar) -> Block:
    return (fmix32(keys + cols.to(tl.uint32) * GOLDEN_RATIO) >> 8).to(tl.int32) >= threshold


@triton.jit(do_not_specialize=["n_rows", "threshold"])
def dropout_add_kernel(
    y: Pointer, residual: Pointer, seed: Pointer, out: Pointer, n_rows: Scalar, threshold: Scalar,
    scale: Scalar, N_COLS: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr,
) -> None:  # fmt: skip
    num_n_tiles = tl.cdiv(N_COLS, BLOCK_N)
    rows = block_indices(tl.program_id(0) // num_n_tiles, BLOCK_M)
    cols = block_indices(tl.program_id(0) % num_n_tiles, BLOCK_N)
    offsets = rows[:, None] * N_COLS + cols[None, :]
    mask = (rows < n_rows)[:, None] & (cols < N_COLS)[None, :]
    values = tl.load(y + offsets, mask=mask).to(tl.float32)
    if seed is not None:
        values = apply_dropout(values, seed, rows, cols, threshold, scale)
    if residual is not None:
        values += tl.load(residual + offsets, mask=mask)
    tl.store(out + offsets, values, mask=mask)


def plan(y: Tensor, residual: Tensor | None, seed: Tensor | None, p: float) -> Function:
    n_rows, n_cols = matrix_shape(y)
    block_n = clamp(next_power_of_2(n_cols), 8, 256)
    block_m = 2048 // block_n
    threshold, scale = reference.threshold_and_scale(p)
    launch = Launch(
        dropout_add_kernel,
        (cdiv(n_rows, block_m) * cdiv(n_cols, block_n),),
        y.device,
        n_rows=n_rows,
        threshold=threshold,
        scale=scale,
        N_COLS=n_cols,
        BLOCK_M=block_m,
        BLOCK_N=block_n,
    )
    dtype = y.dtype if residual is None else torch.promote_types(y.dtype, residual.dtype)
    new_out = allocator(y.shape, dtype, y.device)

    def run(y: Tensor, residual: Tensor | None, seed: Tensor | None, p: float) -> Tensor:
        out = new_out()
        launch(y.contiguous(), None if residual is None else residual.contiguous(), seed, out)
        return out

    return run
