"""Sums dk and dv over a GQA group, for when each query head has written its own partial gradient."""

import triton
import triton.language as tl
from torch import Tensor

from fusewright.runtime.language import Pointer, Scalar, Strides, block_indices
from fusewright.runtime.launch import Launch
from fusewright.runtime.layout import cdiv, next_power_of_2


@triton.jit(do_not_specialize=["seqlen_k"])
def gqa_reduce_kernel(
    dk_partial: Pointer, dv_partial: Pointer, dk: Pointer, dv: Pointer, seqlen_k: Scalar,
    dk_strides: Strides, dv_strides: Strides, NUM_KV_HEADS: tl.constexpr, NUM_SPLITS: tl.constexpr,
    HEAD_DIM: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_D: tl.constexpr,
) -> None:  # fmt: skip
    """The partials are contiguous float32 `[batch, NUM_KV_HEADS, NUM_SPLITS, seqlen_k, HEAD_DIM]`."""
    num_blocks = tl.cdiv(seqlen_k, BLOCK_N)
    batch_head = (tl.program_id(0) // num_blocks).to(tl.int64)
    n = block_indices(tl.program_id(0) % num_blocks, BLOCK_N)[:, None]
    d = tl.arange(0, BLOCK_D)[None, :]
    mask = (n < seqlen_k) & (d < HEAD_DIM)
    dk_acc, dv_acc = tl.zeros((BLOCK_N, BLOCK_D), tl.float32), tl.zeros((BLOCK_N, BLOCK_D), tl.float32)
    for split in range(NUM_SPLITS):
        offsets = ((batch_head * NUM_SPLITS + split) * seqlen_k + n) * HEAD_DIM + d
        dk_acc += tl.load(dk_partial + offsets, mask=mask)
        dv_acc += tl.load(dv_partial + offsets, mask=mask)
    b, h = batch_head // NUM_KV_HEADS, batch_head % NUM_KV_HEADS
    stride_kb, stride_kh, stride_kn = dk_strides
    stride_vb, stride_vh, stride_vn = dv_strides
    tl.store(dk + b * stride_kb + h * stride_kh + n * stride_kn + d, dk_acc, mask=mask)
    tl.store(dv + b * stride_vb + h * stride_vh + n * stride_vn + d, dv_acc, mask=mask)


def launcher(k: Tensor, num_splits: int, dk_strides: tuple[int, ...], dv_strides: tuple[int, ...]) -> Launch:
    batch, num_kv_heads, seqlen_k, head_dim = k.shape
    block_d = next_power_of_2(head_dim)
    block_n = max(1024 // block_d, 1)
    return Launch(
        gqa_reduce_kernel,
        (batch * num_kv_heads * cdiv(seqlen_k, block_n),),
        k.device,
        seqlen_k=seqlen_k,
        dk_strides=dk_strides,
        dv_strides=dv_strides,
        NUM_KV_HEADS=num_kv_heads,
        NUM_SPLITS=num_splits,
        HEAD_DIM=head_dim,
        BLOCK_N=block_n,
        BLOCK_D=block_d,
    )
