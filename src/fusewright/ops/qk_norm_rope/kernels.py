"""The forward pass is RoPE's kernel with weights. The backward pass rotates the gradients back and takes
them through the norm, in one pass: three transfers of q and k where the two ops make five.

Float32 until the stores. A block keeps some heads and walks through its share of the tokens, summing
the weight's gradient, and a second launch adds those sums up.
"""

from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from fusewright.ops.common.sums import adder
from fusewright.ops.rms_norm.backward import through_norm
from fusewright.ops.rope.kernels import Layout, load_angles, load_pairs, rope_kernel, store_heads, strides_of
from fusewright.runtime.language import Constants, Pointer, Scalar, block_indices
from fusewright.runtime.layout import clamp
from fusewright.runtime.op import Function
from fusewright.runtime.target import target_of

RESIDENT = 12  # blocks to launch for each multiprocessor


@triton.jit(do_not_specialize=["places", "tokens"])
def qk_norm_rope_backward_kernel(
    grads: tl.tuple, inputs: tl.tuple, weights: tl.tuple, cos: Pointer, sin: Pointer, results: tl.tuple,
    sums: Pointer, places: Scalar, tokens: Scalar, eps: Scalar, grad_strides: tl.tuple, strides: tl.tuple,
    angle_strides: tl.tuple, S: Constants,
) -> None:  # fmt: skip
    """Each tuple is for q and then k. A block has a row of `sums`, with zeros for the other's weight."""
    FOR_Q: tl.constexpr = (S.q_heads + S.together - 1) // S.together
    block, d = tl.program_id(0), block_indices(0, S.columns)[None, :]
    sums += (tl.program_id(1) * tl.num_programs(0) + block) * 2 * S.channels
    for i in tl.static_range(2):
        for_weight = tl.zeros((S.together, S.columns), tl.float32)
        if (block >= FOR_Q) == (i == 1):
            heads = S.k_heads if i == 1 else S.q_heads
            h, gain = (
                block_indices(block - i * FOR_Q, S.together)[:, None],
                load_pairs(weights[i], 1, True, S)[0],
            )
            for turn in range(tl.program_id(1), places, tl.num_programs(1)):
                place = tl.cast(turn, tl.int64)
                b, t = place // tokens, place % tokens
                first = grads[i] + b * grad_strides[i][0] + h * grad_strides[i][1] + t * grad_strides[i][2]
                own, partner = load_pairs(first, grad_strides[i][3], h < heads, S)
                first = inputs[i] + b * strides[i][0] + h * strides[i][1] + t * strides[i][2]
                x = load_pairs(first, strides[i][3], h < heads, S)[0]
                along, across = load_angles(cos, sin, angle_strides, b, t, S, True)
                grad = own * along + partner * across
                mean_square = tl.where(h < heads, tl.sum(x * x, 1, keep_dims=True) / S.channels, 1.0)
                mean_product = tl.sum(grad * gain * x, 1, keep_dims=True) / S.channels
                result, normed = through_norm(grad * gain, x, mean_square, mean_product, eps)
                store_heads(results[i], place, h, result, heads, S)
                for_weight += grad * normed
        tl.store(sums + i * S.channels + d, tl.sum(for_weight, 0, keep_dims=True), mask=d < S.channels)


def plan(q: Tensor, k: Tensor, _: Tensor, __: Tensor, cos: Tensor, sin: Tensor, eps: float) -> Function:
    layout = Layout(q, k, cos, sin)
    launch = layout.launch(
        rope_kernel, (layout.places * layout.across,), warps=2, eps=float(eps), TRANSPOSED=False
    )
    new_q, new_k = layout.allocators

    def run(q: Tensor, k: Tensor, q_weight: Tensor, k_weight: Tensor, *rest: Any) -> tuple[Tensor, Tensor]:
        q_out, k_out = new_q(), new_k()
        launch(q, k, *rest[:2], q_weight.contiguous(), k_weight.contiguous(), q_out, k_out)
        return q_out, k_out

    return run


def plan_backward(*args: Any) -> Function:
    grad_q, grad_k, q, k, *weights, cos, sin, eps = args
    layout = Layout(q, k, cos, sin)
    splits = clamp(RESIDENT * target_of(q.device).num_sms // max(layout.across, 1), 1, max(layout.places, 1))
    fixed = {"places": layout.places, "eps": float(eps), "grad_strides": strides_of(grad_q, grad_k)}
    launch = layout.launch(qk_norm_rope_backward_kernel, (layout.across, splits), warps=1, **fixed)
    new_sums, add_up = adder(layout.across * splits, [(w.shape, w.dtype) for w in weights], q.device)

    def run(*args: Any) -> tuple[Tensor, ...]:
        results, sums = tuple([new() for new in layout.allocators]), new_sums()
        launch(args[:2], args[2:4], (args[4].contiguous(), args[5].contiguous()), *args[6:8], results, sums)
        return *results, *add_up(sums)

    return run
