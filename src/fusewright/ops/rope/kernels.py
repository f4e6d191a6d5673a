"""out[i] = x[i]·cos[i] ∓ x[partner of i]·sin[i], for q and k in one launch, perhaps after an RMS norm.

Each element is read from memory once and written once, where PyTorch makes five passes for each of the
two tensors. Float32 until the store. The results are stored token by token, the order in which
projections produce them and attention kernels read them.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from fusewright.runtime.allocation import allocator
from fusewright.runtime.language import Block, Constants, Pointer, Scalar, Strides, block_indices
from fusewright.runtime.launch import Launch
from fusewright.runtime.layout import cdiv, next_power_of_2
from fusewright.runtime.op import Function

BLOCK = 1024  # elements, for one warp or with a norm two, by a sweep on an H100


class Sizes(NamedTuple):
    q_heads: int
    k_heads: int
    channels: int
    rotated: int
    together: int  # heads in a block
    columns: int


class Layout:
    """A block takes some heads of q or of k. Each tensor's results have a fresh one from `allocators`."""

    def __init__(self, q: Tensor, k: Tensor, cos: Tensor, sin: Tensor) -> None:
        batch, _, tokens, channels = q.shape
        heads, columns = (q.shape[1], k.shape[1]), next_power_of_2(channels)
        self.sizes = Sizes(*heads, channels, cos.shape[2], max(1, BLOCK // columns), columns)
        self.device, self.places = q.device, batch * tokens
        self.across = sum(cdiv(count, self.sizes.together) for count in heads)
        self.fixed = {"tokens": tokens, "strides": strides_of(q, k), "angle_strides": strides_of(cos, sin)}
        self.allocators = [
            allocator(x.shape, x.dtype, x.device, (tokens * count * channels, channels, count * channels, 1))
            for x, count in zip((q, k), heads, strict=True)
        ]

    def launch(self, kernel: Any, grid: tuple[int, ...], warps: int = 1, **fixed: Any) -> Launch:
        return Launch(kernel, grid, self.device, S=self.sizes, num_warps=warps, **self.fixed, **fixed)


def strides_of(*tensors: Tensor) -> tuple[tuple[int, ...], ...]:
    """With 0 for a dimension of size 1, which both broadcasts it and keeps token counts out."""
    return tuple(
        tuple(step * (size > 1) for size, step in zip(x.shape, x.stride(), strict=True)) for x in tensors
    )


@triton.jit
def partners(channels: Block, ROTATED: tl.constexpr) -> tl.tuple:
    """The channel that each one pairs with, and the sign of that partner's term."""
    return (channels + ROTATED // 2) % max(ROTATED, 1), tl.where(channels < ROTATED // 2, -1.0, 1.0)


@triton.jit
def load_angles(
    cos: Pointer,
    sin: Pointer,
    strides: tl.tuple,
    b: Scalar,
    t: Scalar,
    S: Constants,
    TRANSPOSED: tl.constexpr,
) -> tl.tuple:
    """What multiplies each channel of a token, and what multiplies its partner."""
    d = block_indices(0, S.columns)[None, :]
    other, sign = partners(d, S.rotated)
    cos, sin = cos + b * strides[0][0] + t * strides[0][1], sin + b * strides[1][0] + t * strides[1][1]
    c = tl.load(cos + d * strides[0][2], mask=d < S.rotated, other=1.0)
    s = tl.load(sin + (other if TRANSPOSED else d) * strides[1][2], mask=d < S.rotated, other=0.0)
    return c.to(tl.float32), s * (-sign if TRANSPOSED else sign)


@triton.jit
def load_pairs(first: Pointer, step: Scalar, exists: Block, S: Constants) -> tl.tuple:
    """Every channel of the heads that begin at `first`, and its partner."""
    d = block_indices(0, S.columns)[None, :]
    own = tl.load(first + d * step, mask=exists & (d < S.channels), other=0.0)
    partner = tl.load(first + partners(d, S.rotated)[0] * step, mask=exists & (d < S.rotated), other=0.0)
    return own.to(tl.float32), partner.to(tl.float32)


@triton.jit
def store_heads(
    out: Pointer, place: Scalar, h: Block, values: Block, HEADS: tl.constexpr, S: Constants
) -> None:
    d = block_indices(0, S.columns)[None, :]
    tl.store(out + (place * HEADS + h) * S.channels + d, values, mask=(h < HEADS) & (d < S.channels))


@triton.jit(do_not_specialize=["tokens"])
def rope_kernel(
    q: Pointer, k: Pointer, cos: Pointer, sin: Pointer, q_weight: Pointer, k_weight: Pointer, q_out: Pointer,
    k_out: Pointer, tokens: Scalar, eps: Scalar, strides: tl.tuple, angle_strides: tl.tuple, S: Constants,
    TRANSPOSED: tl.constexpr,
) -> None:  # fmt: skip
    """Without weights there is no norm."""
    FOR_Q: tl.constexpr = (S.q_heads + S.together - 1) // S.together
    ACROSS: tl.constexpr = FOR_Q + (S.k_heads + S.together - 1) // S.together
    place, block = (tl.program_id(0) // ACROSS).to(tl.int64), tl.program_id(0) % ACROSS
    token = (place, place // tokens, place % tokens)
    angles = load_angles(cos, sin, angle_strides, token[1], token[2], S, TRANSPOSED)
    if block < FOR_Q:
        _rotate(q, q_weight, q_out, strides[0], token, block, angles, eps, S.q_heads, S)
    else:
        _rotate(k, k_weight, k_out, strides[1], token, block - FOR_Q, angles, eps, S.k_heads, S)


@triton.jit
def _rotate(
    x: Pointer, weight: Pointer, out: Pointer, strides: Strides, token: tl.tuple, block: Scalar,
    angles: tl.tuple, eps: Scalar, HEADS: tl.constexpr, S: Constants,
) -> None:  # fmt: skip
    place, b, t = token
    h = block_indices(block, S.together)[:, None]
    own, partner = load_pairs(x + b * strides[0] + h * strides[1] + t * strides[2], strides[3], h < HEADS, S)
    if weight is not None:
        scale = tl.rsqrt(tl.sum(own * own, 1, keep_dims=True) / S.channels + eps)
        gains = load_pairs(weight, 1, True, S)
        own, partner = own * scale * gains[0], partner * scale * gains[1]
    store_heads(out, place, h, own * angles[0] + partner * angles[1], HEADS, S)


def plan(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor, transposed: bool = False) -> Function:
    layout = Layout(q, k, cos, sin)
    launch = layout.launch(rope_kernel, (layout.places * layout.across,), eps=0.0, TRANSPOSED=transposed)
    new_q, new_k = layout.allocators

    def run(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
        q_out, k_out = new_q(), new_k()
        launch(q, k, cos, sin, None, None, q_out, k_out)
        return q_out, k_out

    return run


def plan_backward(grad_q: Tensor, grad_k: Tensor, cos: Tensor, sin: Tensor) -> Function:
    return plan(grad_q, grad_k, cos, sin, transposed=True)
