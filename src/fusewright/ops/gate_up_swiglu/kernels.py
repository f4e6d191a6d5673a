"""out = silu(x @ w_gate.T + b_gate) * (x @ w_up.T + b_up), with an optional RMS norm of x first.

A block takes the same rows of both matrices, so it has both factors of its outputs and neither is
written to memory. Everything is float32 until the store.
"""

import triton
import triton.language as tl
from torch import Tensor

from fusewright.ops.common import projection
from fusewright.ops.common.ahead import NOTHING_AHEAD, Ahead, read_ahead
from fusewright.ops.common.projection import begin, fetch, fetch_norm, multiply, tile_position
from fusewright.runtime.allocation import allocator
from fusewright.runtime.language import (
    Constants,
    Pointer,
    Scalar,
    Strides,
    block_indices,
    pdl_wait,
    silu,
)
from fusewright.runtime.launch import Launch, strides_of
from fusewright.runtime.layout import RowView
from fusewright.runtime.op import Function
from fusewright.runtime.target import target_of


@triton.jit(do_not_specialize=["rows"])
def gate_up_swiglu_kernel(
    x: Pointer, norm: Pointer, w_gate: Pointer, w_up: Pointer, b_gate: Pointer, b_up: Pointer, out: Pointer,
    w_down: Pointer, rows: Scalar, hidden: Scalar, x_strides: Strides, gate_strides: Strides,
    up_strides: Strides, eps: Scalar, WIDTH: tl.constexpr, TILE: Constants, AHEAD: Constants,
) -> None:  # fmt: skip
    """`w_down` is only read ahead, for the kernel that follows in a decode step."""
    begin(TILE)
    read_ahead(w_down, tl.program_id(0), tl.num_programs(0), AHEAD)
    row_block, output_block = tile_position(rows, tl.cdiv(hidden, TILE.outputs), TILE)
    m, n = block_indices(row_block, TILE.rows), block_indices(output_block, TILE.outputs)
    matrices = (
        fetch(w_gate, gate_strides, b_gate, n, hidden, WIDTH, TILE),
        fetch(w_up, up_strides, b_up, n, hidden, WIDTH, TILE),
    )
    gains = fetch_norm(norm, WIDTH, TILE)
    pdl_wait(TILE.use_pdl)
    gate, up = multiply(x, x_strides, m, rows, gains, eps, matrices, WIDTH, TILE)
    inside = (m < rows)[:, None] & (n < hidden)[None, :]
    tl.store(out + m[:, None] * hidden + n[None, :], silu(gate) * up, mask=inside)


def launcher(
    x: Tensor,
    w_gate: Tensor,
    w_up: Tensor,
    *,
    eps: float = 0.0,
    use_pdl: bool = False,
    ahead: Ahead = NOTHING_AHEAD,
    tile: projection.Tile | None = None,
) -> Launch:
    rows, hidden, target = RowView(x), len(w_gate), target_of(x.device)
    tile = tile or projection.config(
        rows.count, hidden, rows.width, x.dtype, target, matrices=2, use_pdl=use_pdl
    )
    return Launch(
        gate_up_swiglu_kernel,
        (tile.blocks(rows.count, hidden),),
        x.device,
        rows=rows.count,
        hidden=hidden,
        x_strides=strides_of(x),
        gate_strides=strides_of(w_gate),
        up_strides=strides_of(w_up),
        eps=eps,
        WIDTH=rows.width,
        AHEAD=ahead,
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
