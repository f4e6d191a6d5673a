"""out = x·cos + rotate_half(x)·sin, for q and k in one launch, with an optional RMS norm of each head first.

Each element is read from memory once and written once, where PyTorch makes five passes over each of the two
tensors. Float32 until the store. The outputs are token-major in memory (BSHD), the layout that projections
produce and attention kernels read.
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

BLOCK_ELEMENTS = 1024  # per program of one warp, or of two with the norm; from a sweep on an H100


class Config(NamedTuple):
    num_heads: int
    num_kv_heads: int
    head_dim: int
    rotary_dim: int
    block_h: int  # heads per program
    block_d: int  # `head_dim`, padded to a power of two


class Tiling:
    """What the RoPE kernels' launches share. A program takes `block_h` heads of either q or k."""

    def __init__(self, q: Tensor, k: Tensor, cos: Tensor, sin: Tensor) -> None:
        batch, num_heads, seq_len, head_dim = q.shape
        num_kv_heads, block_d = k.shape[1], next_power_of_2(head_dim)
        block_h = max(1, BLOCK_ELEMENTS // block_d)
        self.device, self.num_tokens = q.device, batch * seq_len
        self.num_head_blocks = cdiv(num_heads, block_h) + cdiv(num_kv_heads, block_h)
        self.new_q, self.new_k = (
            allocator(x.shape, x.dtype, x.device, (seq_len * heads * head_dim, head_dim, heads * head_dim, 1))
            for x, heads in ((q, num_heads), (k, num_kv_heads))
        )
        self._arguments = {
            "seq_len": seq_len,
            "qk_strides": broadcast_strides(q, k),
            "cos_sin_strides": broadcast_strides(cos, sin),
            "CONFIG": Config(num_heads, num_kv_heads, head_dim, cos.shape[2], block_h, block_d),
        }

    def launcher(self, kernel: Any, grid: tuple[int, ...], num_warps: int = 1, **arguments: Any) -> Launch:
        return Launch(kernel, grid, self.device, num_warps=num_warps, **self._arguments, **arguments)


def broadcast_strides(*tensors: Tensor) -> tuple[tuple[int, ...], ...]:
    """Strides with 0 for a dimension of size 1. That broadcasts it, and avoids specialising on lengths."""
    return tuple(
        tuple(stride * (size > 1) for size, stride in zip(x.shape, x.stride(), strict=True)) for x in tensors
    )


@triton.jit
def rotate_half_indices(d: Block, ROTARY_DIM: tl.constexpr) -> tl.tuple:
    """`(index, sign)` such that `rotate_half(x)[d] = sign · x[index]`."""
    return (d + ROTARY_DIM // 2) % max(ROTARY_DIM, 1), tl.where(d < ROTARY_DIM // 2, -1.0, 1.0)


@triton.jit
def load_cos_sin(
    cos: Pointer, sin: Pointer, strides: tl.tuple, b: Scalar, t: Scalar, CONFIG: Constants,
    BACKWARD: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    """A token's cos, and its sin times the sign of `rotate_half`. BACKWARD transposes the rotation."""
    cos_strides, sin_strides = strides
    d = block_indices(0, CONFIG.block_d)[None, :]
    paired, sign = rotate_half_indices(d, CONFIG.rotary_dim)
    cos, sin = cos + b * cos_strides[0] + t * cos_strides[1], sin + b * sin_strides[0] + t * sin_strides[1]
    c = tl.load(cos + d * cos_strides[2], mask=d < CONFIG.rotary_dim, other=1.0)
    s = tl.load(sin + (paired if BACKWARD else d) * sin_strides[2], mask=d < CONFIG.rotary_dim, other=0.0)
    return c.to(tl.float32), s * (-sign if BACKWARD else sign)


@triton.jit
def load_pairs(heads: Pointer, stride_d: Scalar, mask_h: Block, CONFIG: Constants) -> tl.tuple:
    """The heads at these pointers in float32: as they are, and with their rotary halves swapped."""
    d = block_indices(0, CONFIG.block_d)[None, :]
    values = tl.load(heads + d * stride_d, mask=mask_h & (d < CONFIG.head_dim), other=0.0)
    mask = mask_h & (d < CONFIG.rotary_dim)
    paired, _ = rotate_half_indices(d, CONFIG.rotary_dim)
    swapped = tl.load(heads + paired * stride_d, mask=mask, other=0.0)
    return values.to(tl.float32), swapped.to(tl.float32)


@triton.jit
def load_heads(
    x: Pointer, strides: Strides, b: Scalar, h: Block, t: Scalar, num_heads: Scalar, CONFIG: Constants
) -> tl.tuple:
    """`load_pairs` of `x[b, h, t]`."""
    return load_pairs(x + b * strides[0] + h * strides[1] + t * strides[2], strides[3], h < num_heads, CONFIG)


@triton.jit
def store_heads(
    out: Pointer, token: Scalar, h: Block, values: Block, NUM_HEADS: tl.constexpr, CONFIG: Constants
) -> None:
    d = block_indices(0, CONFIG.block_d)[None, :]
    pointers = out + (token * NUM_HEADS + h) * CONFIG.head_dim + d
    tl.store(pointers, values, mask=(h < NUM_HEADS) & (d < CONFIG.head_dim))


@triton.jit(do_not_specialize=["seq_len"])
def rope_kernel(
    q: Pointer, k: Pointer, cos: Pointer, sin: Pointer, q_weight: Pointer, k_weight: Pointer, q_out: Pointer,
    k_out: Pointer, seq_len: Scalar, eps: Scalar, qk_strides: tl.tuple, cos_sin_strides: tl.tuple,
    CONFIG: Constants, BACKWARD: tl.constexpr,
) -> None:  # fmt: skip
    """The norm is applied only if its weights are given."""
    Q_BLOCKS: tl.constexpr = (CONFIG.num_heads + CONFIG.block_h - 1) // CONFIG.block_h
    HEAD_BLOCKS: tl.constexpr = Q_BLOCKS + (CONFIG.num_kv_heads + CONFIG.block_h - 1) // CONFIG.block_h
    q_strides, k_strides = qk_strides
    token, pid_h = (tl.program_id(0) // HEAD_BLOCKS).to(tl.int64), tl.program_id(0) % HEAD_BLOCKS
    b, t = token // seq_len, token % seq_len
    cos_sin = load_cos_sin(cos, sin, cos_sin_strides, b, t, CONFIG, BACKWARD)
    if pid_h < Q_BLOCKS:
        _rotate(q, q_weight, q_out, q_strides, token, b, t, pid_h, cos_sin, eps, CONFIG.num_heads, CONFIG)
    else:
        pid_k = pid_h - Q_BLOCKS
        _rotate(k, k_weight, k_out, k_strides, token, b, t, pid_k, cos_sin, eps, CONFIG.num_kv_heads, CONFIG)


@triton.jit
def _rotate(
    x: Pointer, norm_weight: Pointer, out: Pointer, strides: Strides, token: Scalar, b: Scalar, t: Scalar,
    pid_h: Scalar, cos_sin: tl.tuple, eps: Scalar, NUM_HEADS: tl.constexpr, CONFIG: Constants,
) -> None:  # fmt: skip
    cos, signed_sin = cos_sin
    h = block_indices(pid_h, CONFIG.block_h)[:, None]
    values, swapped = load_heads(x, strides, b, h, t, NUM_HEADS, CONFIG)
    if norm_weight is not None:
        rstd = tl.rsqrt(tl.sum(values * values, 1, keep_dims=True) / CONFIG.head_dim + eps)
        weight, swapped_weight = load_pairs(norm_weight, 1, True, CONFIG)
        values, swapped = values * rstd * weight, swapped * rstd * swapped_weight
    store_heads(out, token, h, values * cos + swapped * signed_sin, NUM_HEADS, CONFIG)


def plan(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor, backward: bool = False) -> Function:
    tiling = Tiling(q, k, cos, sin)
    grid = (tiling.num_tokens * tiling.num_head_blocks,)
    launch = tiling.launcher(rope_kernel, grid, eps=0.0, BACKWARD=backward)
    new_q, new_k = tiling.new_q, tiling.new_k

    def run(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
        q_out, k_out = new_q(), new_k()
        launch(q, k, cos, sin, None, None, q_out, k_out)
        return q_out, k_out

    return run


def plan_backward(grad_q: Tensor, grad_k: Tensor, cos: Tensor, sin: Tensor) -> Function:
    return plan(grad_q, grad_k, cos, sin, backward=True)
