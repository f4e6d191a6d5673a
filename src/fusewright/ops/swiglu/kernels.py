"""out = silu(gate) * up

Two reads and a write, where PyTorch makes three and two. Float32 until the store.
"""

import triton
import triton.language as tl
from torch import Tensor

from fusewright.runtime.language import Pointer, Scalar, Strides, silu, span
from fusewright.runtime.launch import Launch
from fusewright.runtime.layout import Rows, cdiv, clamp, next_power_of_2
from fusewright.runtime.op import Function
from fusewright.runtime.shortcuts import allocator


@triton.jit
def swiglu_kernel(
    gate: Pointer, up: Pointer, out: Pointer, width: Scalar, gate_strides: Strides, up_strides: Strides,
    BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    across = tl.cdiv(width, BLOCK)
    m, n = (tl.program_id(0) // across).to(tl.int64), span(tl.program_id(0) % across, BLOCK)
    g = tl.load(gate + m * gate_strides[0] + n * gate_strides[1], mask=n < width)
    u = tl.load(up + m * up_strides[0] + n * up_strides[1], mask=n < width)
    tl.store(out + m * width + n, silu(g.to(tl.float32)) * u, mask=n < width)


def plan(gate: Tensor, up: Tensor) -> Function:
    gate_rows, up_rows, new_out = Rows(gate), Rows(up), allocator(gate.shape, gate.dtype, gate.device)
    block = clamp(next_power_of_2(gate_rows.width), 128, 1024)
    launch = Launch(
        swiglu_kernel,
        (gate_rows.count * cdiv(gate_rows.width, block),),
        gate.device,
        width=gate_rows.width,
        gate_strides=gate_rows.strides,
        up_strides=up_rows.strides,
        BLOCK=block,
    )

    def run(gate: Tensor, up: Tensor) -> Tensor:
        out = new_out()
        launch(gate_rows(gate), up_rows(up), out)
        return out

    return run
