"""The weighted sum of a token's slots, in their order, added to the residual in float32."""

import triton
import triton.language as tl

from fusewright.runtime.language import (
    Block,
    Pointer,
    Scalar,
    block_indices,
    pdl_launch_dependents,
    pdl_wait,
)

BLOCK = tl.constexpr(1024)


@triton.jit(do_not_specialize=["M"])
def combine_kernel(
    products: Pointer, weights: Pointer, residual: Pointer, out: Pointer, counts: Pointer, M: Scalar,
    N: tl.constexpr, SLOTS: tl.constexpr, BLOCK_E: tl.constexpr, USE_PDL: tl.constexpr,
) -> None:  # fmt: skip
    """It also empties the experts' lists, for the next layer."""
    pdl_wait(USE_PDL)
    pdl_launch_dependents(USE_PDL)
    m = tl.program_id(0).to(tl.int64)
    combine(products, weights, residual, out, m, block_indices(tl.program_id(1), BLOCK), M, N, SLOTS)
    if m + tl.program_id(1) == 0:
        tl.store(counts + tl.arange(0, BLOCK_E), 0)


@triton.jit
def combine(
    products: Pointer, weights: Pointer, residual: Pointer, out: Pointer, m: Scalar, n: Block, M: Scalar,
    N: tl.constexpr, SLOTS: tl.constexpr,
) -> None:  # fmt: skip
    """Columns `n` of token `m`. `out` may alias `residual`. A vacant row's products were never written."""
    total = tl.zeros(n.shape, tl.float32)
    for slot in tl.static_range(SLOTS):
        pair = slot * M + m
        weight = tl.load(weights + pair)
        product = tl.load(products + pair * N + n, mask=n < N, cache_modifier=".cg")
        total += tl.where(weight == 0, 0.0, weight * product)
    if residual is not None:
        total += tl.load(residual + m * N + n, mask=n < N)
    tl.store(out + m * N + n, total, mask=n < N)
