"""out[i] = x[i]·cos[i] ∓ x[partner of i]·sin[i], for q and k in one launch.

Each element is read from memory once and written once, where PyTorch makes five passes for each of the
two tensors. Float32 until the store. The results are stored token by token, the order in which
projections produce them and attention kernels read them.
"""

import triton
import triton.language as tl
from torch import Tensor

from fusewright.runtime.language import Block, Pointer, Scalar, Strides, span
from fusewright.runtime.launch import Launch
from fusewright.runtime.layout import cdiv, next_power_of_2
from fusewright.runtime.op import Function
from fusewright.runtime.shortcuts import allocator

BLOCK, WARPS = 1024, 1  # elements and warps per block, by a sweep on an H100


@triton.jit
def partners(channels: Block, ROTATED: tl.constexpr) -> tl.tuple:
    """The channel that each one pairs with, and the sign of that partner's term."""
    return (channels + ROTATED // 2) % max(ROTATED, 1), tl.where(channels < ROTATED // 2, -1.0, 1.0)


@triton.jit(do_not_specialize=["tokens"])
def rope_kernel(
    q: Pointer, k: Pointer, cos: Pointer, sin: Pointer, q_out: Pointer, k_out: Pointer,
    tokens: Scalar, heads: tl.tuple, q_strides: Strides, k_strides: Strides, cos_strides: Strides,
    sin_strides: Strides, CHANNELS: tl.constexpr, ROTATED: tl.constexpr, HEADS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    place = tl.program_id(0).to(tl.int64)
    b, t, d = place // tokens, place % tokens, span(0, COLUMNS)[None, :]
    c = tl.load(
        cos + b * cos_strides[0] + t * cos_strides[1] + d * cos_strides[2], mask=d < ROTATED, other=1.0
    )
    s = tl.load(
        sin + b * sin_strides[0] + t * sin_strides[1] + d * sin_strides[2], mask=d < ROTATED, other=0.0
    )
    q_blocks, block = tl.cdiv(heads[0], HEADS), tl.program_id(1)
    if block < q_blocks:
        _rotate(q, q_out, q_strides, place, b, t, span(block, HEADS), heads[0], d, c, s, CHANNELS, ROTATED)
    else:
        _rotate(
            k,
            k_out,
            k_strides,
            place,
            b,
            t,
            span(block - q_blocks, HEADS),
            heads[1],
            d,
            c,
            s,
            CHANNELS,
            ROTATED,
        )


@triton.jit
def _rotate(
    x: Pointer, out: Pointer, strides: Strides, place: Scalar, b: Scalar, t: Scalar, h: Block, heads: Scalar,
    d: Block, cos: Block, sin: Block, CHANNELS: tl.constexpr, ROTATED: tl.constexpr,
) -> None:  # fmt: skip
    x += b * strides[0] + h[:, None] * strides[1] + t * strides[2]
    inside = (h < heads)[:, None] & (d < CHANNELS)
    other, sign = partners(d, ROTATED)
    own = tl.load(x + d * strides[3], mask=inside).to(tl.float32)
    partner = tl.load(x + other * strides[3], mask=inside & (d < ROTATED), other=0.0).to(tl.float32)
    tl.store(out + (place * heads + h[:, None]) * CHANNELS + d, own * cos + sign * partner * sin, mask=inside)


def plan(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor) -> Function:
    batch, q_heads, tokens, channels = q.shape
    heads, columns = (q_heads, k.shape[1]), next_power_of_2(channels)
    together = max(1, BLOCK // columns)

    def strides(x: Tensor) -> tuple[int, ...]:
        """With 0 for a dimension of size 1, which both broadcasts it and keeps token counts out."""
        return tuple(stride if size > 1 else 0 for size, stride in zip(x.shape, x.stride(), strict=True))

    launch = Launch(
        rope_kernel,
        (batch * tokens, sum(cdiv(count, together) for count in heads)),
        q.device,
        tokens=tokens,
        heads=heads,
        q_strides=strides(q),
        k_strides=strides(k),
        cos_strides=strides(cos),
        sin_strides=strides(sin),
        CHANNELS=channels,
        ROTATED=cos.shape[2],
        HEADS=together,
        COLUMNS=columns,
        num_warps=WARPS,
    )
    new_q, new_k = (
        allocator(x.shape, x.dtype, x.device, (tokens * count * channels, channels, count * channels, 1))
        for x, count in zip((q, k), heads, strict=True)
    )

    def run(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
        q_out, k_out = new_q(), new_k()
        launch(q, k, cos, sin, q_out, k_out)
        return q_out, k_out

    return run
