"""out = silu(gate) * up

Two reads and a write, where PyTorch makes three and two. The backward pass makes three and two, where
PyTorch makes six and three. Float32 until the stores.
"""

from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from fusewright.runtime.allocation import allocator
from fusewright.runtime.language import (
    Block,
    Pointer,
    Scalar,
    Strides,
    block_indices,
    pdl_wait,
    sigmoid,
    silu,
)
from fusewright.runtime.launch import Launch, early_launch_options
from fusewright.runtime.layout import RowView, cdiv, clamp, next_power_of_2
from fusewright.runtime.op import Function


@triton.jit
def swiglu_kernel(
    gate: Pointer, up: Pointer, out: Pointer, width: Scalar, gate_strides: Strides, up_strides: Strides,
    BLOCK: tl.constexpr, EARLY: tl.constexpr,
) -> None:  # fmt: skip
    pdl_wait(EARLY)
    place, inside, g, u = _load(gate, up, tl.program_id(0), width, gate_strides, up_strides, BLOCK)
    tl.store(out + place, silu(g) * u, mask=inside)


@triton.jit
def swiglu_backward_kernel(
    grad: Pointer, gate: Pointer, up: Pointer, grad_gate: Pointer, grad_up: Pointer, out: Pointer,
    width: Scalar, gate_strides: Strides, up_strides: Strides, BLOCK: tl.constexpr, EARLY: tl.constexpr,
) -> None:  # fmt: skip
    """`out`, which may be None or `grad` itself, gets the forward's result again."""
    pdl_wait(EARLY)
    block = tl.num_programs(0) - 1 - tl.program_id(0)  # the last rows written are the likeliest to be cached
    place, inside, g, u = _load(gate, up, block, width, gate_strides, up_strides, BLOCK)
    for_gate, for_up, again = through_swiglu(tl.load(grad + place, mask=inside).to(tl.float32), g, u)
    tl.store(grad_gate + place, for_gate, mask=inside)
    tl.store(grad_up + place, for_up, mask=inside)
    if out is not None:
        tl.debug_barrier()  # a thread might else overwrite what another has yet to read
        tl.store(out + place, again, mask=inside)


@triton.jit
def through_swiglu(grad: Block, gate: Block, up: Block) -> tl.tuple:
    """The gradients of `gate` and `up`, and the result."""
    share = sigmoid(gate)
    active = gate * share
    return grad * up * (share + active * (1 - share)), grad * active, active * up


@triton.jit
def _load(
    gate: Pointer, up: Pointer, block: Scalar, width: Scalar, gate_strides: Strides, up_strides: Strides,
    BLOCK: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    """A block's offsets in a contiguous tensor, their mask, and its share of both inputs."""
    across = tl.cdiv(width, BLOCK)
    m, n = (block // across).to(tl.int64), block_indices(block % across, BLOCK)
    g = tl.load(gate + m * gate_strides[0] + n * gate_strides[1], mask=n < width)
    u = tl.load(up + m * up_strides[0] + n * up_strides[1], mask=n < width)
    return m * width + n, n < width, g.to(tl.float32), u.to(tl.float32)


def launcher(kernel: Any, gate: Tensor, up: Tensor) -> Launch:
    rows = RowView(gate)
    block = clamp(next_power_of_2(rows.width), 128, 512)
    fixed = {
        "width": rows.width,
        "gate_strides": rows.strides,
        "up_strides": RowView(up).strides,
        "BLOCK": block,
        **early_launch_options(gate.device),
    }
    return Launch(kernel, (rows.count * cdiv(rows.width, block),), gate.device, **fixed)


def plan(gate: Tensor, up: Tensor) -> Function:
    gate_rows, up_rows, new_out = RowView(gate), RowView(up), allocator(gate.shape, gate.dtype, gate.device)
    launch = launcher(swiglu_kernel, gate, up)

    def run(gate: Tensor, up: Tensor) -> Tensor:
        out = new_out()
        launch(gate_rows(gate), up_rows(up), out)
        return out

    return run


def plan_backward(_: Tensor, gate: Tensor, up: Tensor) -> Function:
    gate_rows, up_rows, new_grad = RowView(gate), RowView(up), allocator(gate.shape, gate.dtype, gate.device)
    launch = launcher(swiglu_backward_kernel, gate, up)

    def run(grad: Tensor, gate: Tensor, up: Tensor) -> tuple[Tensor, Tensor]:
        found = new_grad(), new_grad()
        launch(grad.contiguous(), gate_rows(gate), up_rows(up), *found, None)
        return found

    return run
