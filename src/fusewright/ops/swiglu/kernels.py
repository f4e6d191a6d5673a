"""out = silu(gate) * up, or gelu_tanh(gate) * up

Two reads and a write, where PyTorch makes three and two. The backward pass makes three and two, where
PyTorch makes six and three. Float32 until the stores.
"""

from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from fusewright.ops.common.activations import glu, sigmoid_argument
from fusewright.runtime.allocation import allocator
from fusewright.runtime.language import (
    Block,
    Pointer,
    Scalar,
    Strides,
    block_indices,
    pdl_wait,
    sigmoid,
)
from fusewright.runtime.launch import Launch, early_launch_options
from fusewright.runtime.layout import RowView, cdiv, clamp, next_power_of_2
from fusewright.runtime.op import Function


@triton.jit
def swiglu_kernel(
    gate: Pointer, up: Pointer, out: Pointer, width: Scalar, gate_strides: Strides, up_strides: Strides,
    ACTIVATION: tl.constexpr, BLOCK: tl.constexpr, EARLY: tl.constexpr,
) -> None:  # fmt: skip
    pdl_wait(EARLY)
    offsets, mask, g, u = _load_gate_up(gate, up, tl.program_id(0), width, gate_strides, up_strides, BLOCK)
    tl.store(out + offsets, glu(g, u, ACTIVATION), mask=mask)


@triton.jit
def swiglu_backward_kernel(
    grad: Pointer, gate: Pointer, up: Pointer, grad_gate: Pointer, grad_up: Pointer, out: Pointer,
    width: Scalar, gate_strides: Strides, up_strides: Strides, ACTIVATION: tl.constexpr, BLOCK: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:  # fmt: skip
    """`out`, which may be None or `grad` itself, receives the recomputed forward output."""
    pdl_wait(EARLY)
    block = tl.num_programs(0) - 1 - tl.program_id(0)  # the last rows written are most likely cached
    offsets, mask, g, u = _load_gate_up(gate, up, block, width, gate_strides, up_strides, BLOCK)
    dg, du, recomputed = swiglu_backward(tl.load(grad + offsets, mask=mask).to(tl.float32), g, u, ACTIVATION)
    tl.store(grad_gate + offsets, dg, mask=mask)
    tl.store(grad_up + offsets, du, mask=mask)
    if out is not None:
        tl.debug_barrier()  # or one thread could overwrite `grad` before another has read it
        tl.store(out + offsets, recomputed, mask=mask)


@triton.jit
def swiglu_backward(grad: Block, gate: Block, up: Block, ACTIVATION: tl.constexpr) -> tl.tuple:
    """The gradients of `gate` and `up`, and the forward output."""
    z, dz = sigmoid_argument(gate, ACTIVATION)
    sig = sigmoid(z)
    activated = gate * sig
    return grad * up * (sig + activated * dz * (1 - sig)), grad * activated, activated * up


@triton.jit
def _load_gate_up(
    gate: Pointer, up: Pointer, block: Scalar, width: Scalar, gate_strides: Strides, up_strides: Strides,
    BLOCK: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    """A block's offsets in a contiguous tensor, their mask, and its `gate` and `up` in float32."""
    blocks_per_row = tl.cdiv(width, BLOCK)
    m, n = (block // blocks_per_row).to(tl.int64), block_indices(block % blocks_per_row, BLOCK)
    stride_gm, stride_gn = gate_strides
    stride_um, stride_un = up_strides
    g = tl.load(gate + m * stride_gm + n * stride_gn, mask=n < width)
    u = tl.load(up + m * stride_um + n * stride_un, mask=n < width)
    return m * width + n, n < width, g.to(tl.float32), u.to(tl.float32)


def launcher(kernel: Any, gate: Tensor, up: Tensor, activation: str) -> Launch:
    rows = RowView(gate)
    block = clamp(next_power_of_2(rows.width), 128, 512)
    fixed = {
        "width": rows.width,
        "gate_strides": rows.strides,
        "up_strides": RowView(up).strides,
        "ACTIVATION": activation,
        "BLOCK": block,
        **early_launch_options(gate.device),
    }
    return Launch(kernel, (rows.count * cdiv(rows.width, block),), gate.device, **fixed)


def plan(gate: Tensor, up: Tensor, activation: str) -> Function:
    gate_rows, up_rows, new_out = RowView(gate), RowView(up), allocator(gate.shape, gate.dtype, gate.device)
    launch = launcher(swiglu_kernel, gate, up, activation)

    def run(gate: Tensor, up: Tensor, *_: str) -> Tensor:
        out = new_out()
        launch(gate_rows(gate), up_rows(up), out)
        return out

    return run


def plan_backward(grad: Tensor, gate: Tensor, up: Tensor, activation: str) -> Function:
    gate_rows, up_rows, new_grad = RowView(gate), RowView(up), allocator(gate.shape, gate.dtype, gate.device)
    launch = launcher(swiglu_backward_kernel, gate, up, activation)

    def run(grad: Tensor, gate: Tensor, up: Tensor, *_: str) -> tuple[Tensor, Tensor]:
        grad_gate, grad_up = new_grad(), new_grad()
        launch(grad.contiguous(), gate_rows(gate), up_rows(up), grad_gate, grad_up, None)
        return grad_gate, grad_up

    return run
