"""Kernels that expose a device function to a test."""

import triton
import triton.language as tl

from fusewright.ops.sample.kernels import pick


@triton.jit
def pick_kernel(weights, out, uniform):
    tl.store(out, pick(tl.load(weights + tl.arange(0, 8)), uniform))
