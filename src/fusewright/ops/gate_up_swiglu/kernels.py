"""out = silu(x @ w_gate.T + b_gate) * (x @ w_up.T + b_up), with an optional RMS norm of x first.

A program takes the same rows of both weights, so neither gate nor up is written to memory. Everything is
float32 until the store. The generator also uses it for GeGLU.
"""

import triton
import triton.language as tl
from torch import Tensor

from fusewright.ops.common import projection
from fusewright.ops.common.activations import glu
from fusewright.ops.common.pacing import NO_PACING, Pacing, wait_for_turn
from fusewright.ops.common.prefetch import NO_PREFETCH, L2Prefetch, prefetch_weight
from fusewright.ops.common.projection import (
    load_norm_weight,
    matmul,
    pdl_prologue,
    prepare_weight,
    tile_position,
)
from fusewright.runtime.allocation import allocator
from fusewright.runtime.language import Constants, Pointer, Scalar, Strides, block_indices, pdl_wait
from fusewright.runtime.launch import Launch, strides_of
from fusewright.runtime.layout import RowView, matrix_shape
from fusewright.runtime.op import Function
from fusewright.runtime.target import target_of


@triton.jit(do_not_specialize=["M"])
def gate_up_swiglu_kernel(
    x: Pointer, norm_weight: Pointer, w_gate: Pointer, w_up: Pointer, b_gate: Pointer, b_up: Pointer,
    out: Pointer, w_down: Pointer, M: Scalar, N: Scalar, x_strides: Strides, gate_strides: Strides,
    up_strides: Strides, FUSION: Constants, K: tl.constexpr, TILE: Constants, PREFETCH: Constants,
    PACING: Constants,
) -> None:  # fmt: skip
    """`w_down` is only prefetched into L2, for the next kernel of a decode step."""
    pdl_prologue(TILE)
    wait_for_turn(PACING)
    prefetch_weight(w_down, tl.program_id(0), tl.num_programs(0), PREFETCH)
    pid_m, pid_n = tile_position(M, tl.cdiv(N, TILE.block_n), TILE)
    m, n = block_indices(pid_m, TILE.block_m), block_indices(pid_n, TILE.block_n)
    weights = (
        prepare_weight(w_gate, gate_strides, b_gate, n, N, K, TILE),
        prepare_weight(w_up, up_strides, b_up, n, N, K, TILE),
    )
    norm_tiles = load_norm_weight(norm_weight, K, TILE)
    pdl_wait(TILE.use_pdl)
    gate, up = matmul(x, x_strides, m, M, norm_tiles, FUSION, weights, K, TILE)
    mask = (m < M)[:, None] & (n < N)[None, :]
    tl.store(out + m[:, None] * N + n[None, :], glu(gate, up, FUSION.activation), mask=mask)


def launcher(
    x: Tensor,
    w_gate: Tensor,
    w_up: Tensor,
    *,
    fusion: projection.Fusion = projection.NO_FUSION,
    use_pdl: bool = False,
    prefetch: L2Prefetch = NO_PREFETCH,
    pacing: Pacing = NO_PACING,
    tile: projection.Tile | None = None,
) -> Launch:
    (M, K), N, target = matrix_shape(x), len(w_gate), target_of(x.device)
    tile = tile or projection.config(M, N, K, x.dtype, target, num_weights=2, use_pdl=use_pdl)
    return Launch(
        gate_up_swiglu_kernel,
        (tile.num_programs(M, N),),
        x.device,
        M=M,
        N=N,
        x_strides=strides_of(x),
        gate_strides=strides_of(w_gate),
        up_strides=strides_of(w_up),
        FUSION=fusion,
        K=K,
        PREFETCH=prefetch,
        PACING=pacing,
        **tile.options(),
    )


def plan(x: Tensor, w_gate: Tensor, w_up: Tensor) -> Function:
    rows, launch = RowView(x), launcher(x, w_gate, w_up)
    new_out = allocator((*rows.leading, len(w_gate)), x.dtype, x.device)

    def run(x: Tensor, w_gate: Tensor, w_up: Tensor) -> Tensor:
        out = new_out()
        launch(rows(x), None, w_gate, w_up, None, None, out, None)
        return out

    return run
