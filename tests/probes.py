"""Kernels that expose a device function to a test."""

import triton
import triton.language as tl

from fusewright.ops.common.activations import activate_with_slope
from fusewright.ops.sample.kernels import pick


@triton.jit
def pick_kernel(weights, out, uniform):
    tl.store(out, pick(tl.load(weights + tl.arange(0, 8)), uniform))


@triton.jit
def activation_probe(x, values, slopes, KIND):
    i = tl.program_id(0) * 4096 + tl.arange(0, 4096)
    value, slope = activate_with_slope(tl.load(x + i).to(tl.float32), KIND)
    tl.store(values + i, value)
    tl.store(slopes + i, slope)


@triton.jit
def copy_probe(source, out, read_from, write_from, write_step):
    """Each block copies 8 elements."""
    block, i = tl.program_id(0), tl.arange(0, 8)
    tl.store(out + write_from + block * write_step + i, tl.load(source + read_from + block * 8 + i))


@triton.jit
def table_probe(table, out, read_from):
    source = tl.load(table).to(tl.pointer_type(tl.float32))
    tl.store(out + tl.arange(0, 8), tl.load(source + read_from + tl.arange(0, 8)))
