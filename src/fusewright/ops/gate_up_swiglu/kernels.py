"""out = silu(x @ w_gate.T + b_gate) * (x @ w_up.T + b_up), with an optional RMS norm of x first.

A block takes rows from the two matrices in turn, so one product yields both factors of its outputs and
neither is written to memory. Everything is float32 until the store.
"""

import triton
import triton.language as tl
from torch import Tensor

from fusewright.ops.common import projection
from fusewright.ops.common.projection import project
from fusewright.runtime.language import Block, Constants, Pointer, Scalar, Strides, prefetch, silu, span
from fusewright.runtime.launch import Launch
from fusewright.runtime.layout import Rows
from fusewright.runtime.op import Function
from fusewright.runtime.target import target_of


@triton.jit(do_not_specialize=["rows"])
def gate_up_swiglu_kernel(
    x: Pointer, norm: Pointer, w_gate: Pointer, w_up: Pointer, b_gate: Pointer, b_up: Pointer, out: Pointer,
    rows: Scalar, hidden: Scalar, x_strides: Strides, w_strides: Strides, eps: Scalar,
    WIDTH: tl.constexpr, TILE: Constants,
) -> None:  # fmt: skip
    across = tl.cdiv(2 * hidden, TILE.outputs)
    m, block = span(tl.program_id(0) // across, TILE.rows), tl.program_id(0) % across

    interleaved = span(block, TILE.outputs)
    is_up, n_read = interleaved % 2, tl.minimum(interleaved // 2, hidden - 1)
    w_rows = _either(w_gate, w_up, is_up) + n_read * w_strides[0]
    if TILE.ahead > 0:
        if block < TILE.ahead:
            line = tl.minimum(tl.arange(0, 32) * 64, WIDTH - 1)
            prefetch(w_rows[:, None] + (TILE.ahead * TILE.outputs // 2) * w_strides[0] + line[None, :])
    bias = None
    if b_gate is not None:
        bias = _either(b_gate, b_up, is_up) + n_read
    x_rows = x + tl.minimum(m, rows - 1) * x_strides[0]
    both = project(x_rows, m < rows, x_strides[1], norm, eps, w_rows, w_strides[1], bias, None, WIDTH, TILE)

    gate, up = tl.split(tl.reshape(both, (TILE.rows, TILE.outputs // 2, 2)))
    n = span(block, TILE.outputs // 2)
    inside = (m < rows)[:, None] & (n < hidden)[None, :]
    tl.store(out + m[:, None] * hidden + n[None, :], silu(gate) * up, mask=inside)


@triton.jit
def _either(first: Pointer, second: Pointer, which: Block) -> Pointer:
    """By arithmetic, because after `tl.where` Triton 3.8 forgets the alignment and loads singly."""
    return (first.to(tl.int64) + which * (second.to(tl.int64) - first.to(tl.int64))).to(first.dtype)


def launcher(x: Tensor, weight: Tensor, *, eps: float = 0.0, chained: bool = False) -> Launch:
    """For two matrices that both have the shape and strides of `weight`."""
    rows, hidden = Rows(x), len(weight)
    tile = projection.config(rows.count, 2 * hidden, rows.width, x.dtype, target_of(x.device), chained)
    return Launch(
        gate_up_swiglu_kernel,
        (tile.blocks(rows.count, 2 * hidden),),
        x.device,
        rows=rows.count,
        hidden=hidden,
        x_strides=rows.strides,
        w_strides=weight.stride(),
        eps=eps,
        WIDTH=rows.width,
        **tile.options(),
    )


def plan(x: Tensor, w_gate: Tensor, w_up: Tensor) -> Function:
    alike = w_gate.stride() == w_up.stride()
    rows, launch = Rows(x), launcher(x, w_gate if alike else w_gate.contiguous())
    shape = (*rows.leading, len(w_gate))

    def run(x: Tensor, w_gate: Tensor, w_up: Tensor) -> Tensor:
        if not alike:
            w_gate, w_up = w_gate.contiguous(), w_up.contiguous()
        out = x.new_empty(shape)
        launch(rows(x), None, w_gate, w_up, None, None, out)
        return out

    return run
