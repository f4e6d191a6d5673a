"""Kernels that expose a device function to a test."""

import triton
import triton.language as tl

from fusewright.ops.common.activations import activate_biased, activate_with_grad
from fusewright.ops.sample.kernels import multinomial


@triton.jit
def multinomial_kernel(weights, out, uniform):
    tl.store(out, multinomial(tl.load(weights + tl.arange(0, 8)), uniform))


@triton.jit
def activation_probe(x, values, derivatives, ACTIVATION):
    """`values` has two rows: from `activate_with_grad`, and from `activate_biased`."""
    i = tl.program_id(0) * 4096 + tl.arange(0, 4096)
    value, derivative = activate_with_grad(tl.load(x + i).to(tl.float32), ACTIVATION)
    tl.store(values + i, value)
    tl.store(derivatives + i, derivative)
    half = tl.load(x + i) / 2
    tl.store(values + tl.num_programs(0) * 4096 + i, activate_biased(half, half, ACTIVATION))


@triton.jit
def copy_probe(source, out, read_from, write_from, write_step):
    """Each program copies 8 elements."""
    pid, i = tl.program_id(0), tl.arange(0, 8)
    tl.store(out + write_from + pid * write_step + i, tl.load(source + read_from + pid * 8 + i))


@triton.jit
def table_probe(table, out, read_from):
    source = tl.load(table).to(tl.pointer_type(tl.float32))
    tl.store(out + tl.arange(0, 8), tl.load(source + read_from + tl.arange(0, 8)))
