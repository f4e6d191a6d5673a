"""The forward pass is the RoPE kernel with norm weights. The backward pass fuses the transposed rotation with
the norm's backward: three passes over q and k, where the two separate ops make five.

Float32 until the stores. A backward program takes a block of heads and loops over its share of the tokens,
accumulating the weight's gradient. A second launch reduces those partial sums.
"""

import triton
import triton.language as tl
from torch import Tensor

from fusewright.ops.common.sums import split_reducer
from fusewright.ops.rms_norm.backward import rms_norm_backward
from fusewright.ops.rope.kernels import (
    Tiling,
    broadcast_strides,
    load_cos_sin,
    load_heads,
    load_pairs,
    rope_kernel,
    store_heads,
)
from fusewright.runtime.language import Constants, Pointer, Scalar, block_indices
from fusewright.runtime.layout import clamp
from fusewright.runtime.op import Function
from fusewright.runtime.target import target_of

PROGRAMS_PER_SM = 12


@triton.jit(do_not_specialize=["num_tokens", "seq_len"])
def qk_norm_rope_backward_kernel(
    grad_outputs: tl.tuple, inputs: tl.tuple, weights: tl.tuple, cos: Pointer, sin: Pointer,
    grad_inputs: tl.tuple, partials: Pointer, num_tokens: Scalar, seq_len: Scalar, eps: Scalar,
    grad_strides: tl.tuple, qk_strides: tl.tuple, cos_sin_strides: tl.tuple, CONFIG: Constants,
) -> None:  # fmt: skip
    """Tuples are (q, k) pairs. Each program writes one row of `partials`, with zeros for the other weight."""
    Q_BLOCKS: tl.constexpr = (CONFIG.num_heads + CONFIG.block_h - 1) // CONFIG.block_h
    HEAD_DIM: tl.constexpr = CONFIG.head_dim
    pid_h, d = tl.program_id(0), block_indices(0, CONFIG.block_d)[None, :]
    partials += (tl.program_id(1) * tl.num_programs(0) + pid_h) * 2 * HEAD_DIM
    for i in tl.static_range(2):
        grad_weight = tl.zeros((CONFIG.block_h, CONFIG.block_d), tl.float32)
        if (pid_h >= Q_BLOCKS) == (i == 1):
            num_heads = CONFIG.num_kv_heads if i == 1 else CONFIG.num_heads
            h = block_indices(pid_h - i * Q_BLOCKS, CONFIG.block_h)[:, None]
            weight = load_pairs(weights[i], 1, True, CONFIG)[0]
            for index in range(tl.program_id(1), num_tokens, tl.num_programs(1)):
                token = tl.cast(index, tl.int64)
                b, t = token // seq_len, token % seq_len
                grad_out, swapped = load_heads(grad_outputs[i], grad_strides[i], b, h, t, num_heads, CONFIG)
                x = load_heads(inputs[i], qk_strides[i], b, h, t, num_heads, CONFIG)[0]
                c, signed_s = load_cos_sin(cos, sin, cos_sin_strides, b, t, CONFIG, True)
                grad = grad_out * c + swapped * signed_s
                mean_square = tl.where(h < num_heads, tl.sum(x * x, 1, keep_dims=True) / HEAD_DIM, 1.0)
                mean_product = tl.sum(grad * weight * x, 1, keep_dims=True) / HEAD_DIM
                grad_x, normed = rms_norm_backward(grad * weight, x, mean_square, mean_product, eps)
                store_heads(grad_inputs[i], token, h, grad_x, num_heads, CONFIG)
                grad_weight += grad * normed
        tl.store(partials + i * HEAD_DIM + d, tl.sum(grad_weight, 0, keep_dims=True), mask=d < HEAD_DIM)


def plan(
    q: Tensor, k: Tensor, q_weight: Tensor, k_weight: Tensor, cos: Tensor, sin: Tensor, eps: float
) -> Function:
    tiling = Tiling(q, k, cos, sin)
    grid = (tiling.num_tokens * tiling.num_head_blocks,)
    launch = tiling.launcher(rope_kernel, grid, num_warps=2, eps=float(eps), BACKWARD=False)
    new_q, new_k = tiling.new_q, tiling.new_k

    def run(
        q: Tensor, k: Tensor, q_weight: Tensor, k_weight: Tensor, cos: Tensor, sin: Tensor, eps: float
    ) -> tuple[Tensor, Tensor]:
        q_out, k_out = new_q(), new_k()
        launch(q, k, cos, sin, q_weight.contiguous(), k_weight.contiguous(), q_out, k_out)
        return q_out, k_out

    return run


def plan_backward(
    grad_q: Tensor, grad_k: Tensor, q: Tensor, k: Tensor, q_weight: Tensor, k_weight: Tensor,
    cos: Tensor, sin: Tensor, eps: float,
) -> Function:  # fmt: skip
    tiling = Tiling(q, k, cos, sin)
    max_programs = PROGRAMS_PER_SM * target_of(q.device).num_sms
    num_splits = clamp(max_programs // max(tiling.num_head_blocks, 1), 1, max(tiling.num_tokens, 1))
    launch = tiling.launcher(
        qk_norm_rope_backward_kernel,
        (tiling.num_head_blocks, num_splits),
        num_tokens=tiling.num_tokens,
        eps=float(eps),
        grad_strides=broadcast_strides(grad_q, grad_k),
    )
    new_q, new_k = tiling.new_q, tiling.new_k
    new_partials, reduce_partials = split_reducer(
        tiling.num_head_blocks * num_splits, [(w.shape, w.dtype) for w in (q_weight, k_weight)], q.device
    )

    def run(
        grad_q: Tensor, grad_k: Tensor, q: Tensor, k: Tensor, q_weight: Tensor, k_weight: Tensor,
        cos: Tensor, sin: Tensor, eps: float,
    ) -> tuple[Tensor, ...]:  # fmt: skip
        grad_inputs, partials = (new_q(), new_k()), new_partials()
        weights = q_weight.contiguous(), k_weight.contiguous()
        launch((grad_q, grad_k), (q, k), weights, cos, sin, grad_inputs, partials)
        return *grad_inputs, *reduce_partials(partials)

    return run
