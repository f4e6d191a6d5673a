"""The FFN kernels' GEMMs, on tiles that are either plain or split into two float16 terms.

Every operand is a few whole rows of x, of the output's gradient, of w1 or of w2.T. With the precision
`fp16x3` each row is scaled into float16's range by itself, so rows of very different sizes keep their
accuracy, and a NaN or an infinity reaches only the results that depend on it.
"""

import triton
import triton.language as tl

from fusewright.ops.common.fp16x3 import dot_fp16x3, split_fp16
from fusewright.runtime.language import Block, Constants, dot


@triton.jit
def as_operand(rows: Block, CFG: Constants) -> tl.tuple:
    if CFG.precision == "fp16x3":
        magnitude = tl.abs(rows) + 0 * rows  # an infinity becomes NaN, which the maximum skips
        hi, lo, scale = split_fp16(rows, tl.max(magnitude, 1, keep_dims=True))
        return hi, lo, tl.max(scale, 1)
    else:
        return rows


@triton.jit
def project(a: tl.tuple, b: tl.tuple, CFG: Constants) -> Block:
    """`a @ b.T`"""
    if CFG.precision == "fp16x3":
        return dot_fp16x3((a[0], a[1], a[2][:, None]), (tl.trans(b[0]), tl.trans(b[1]), b[2][None, :]))
    else:
        return dot(a, tl.trans(b), None, CFG.precision)


@triton.jit
def split_left(a: Block, b_scales: Block) -> tl.tuple:
    """The split `a` of `a @ b`, with the scales of b's rows folded in."""
    a *= b_scales[None, :]
    return split_fp16(a, tl.max(tl.abs(a), 1, keep_dims=True))


@triton.jit
def accumulate(a: Block, b: tl.tuple, acc: Block, CFG: Constants) -> Block:
    """`acc + a @ b`, for float32 `a`."""
    if CFG.precision == "fp16x3":
        # Added outside the tensor cores, whose truncation would build up over the loop.
        return acc + dot_fp16x3(split_left(a, b[2]), (b[0], b[1], 1.0))
    else:
        return dot(a.to(b.dtype), b, acc, CFG.precision)
