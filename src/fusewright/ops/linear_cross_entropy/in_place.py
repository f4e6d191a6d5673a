"""Kernels that compute a chunk's losses, and overwrite its logits with their gradient.

The two-pass kernel reads a row twice, since no probability is known until the row's sum is. But the GEMMs
that follow can scale a row almost for free. So where the dtype has the range for it, the one-pass kernel
stores the unnormalised exp(z − z[label]), and leaves the division by the sum to them.
"""

import triton
import triton.language as tl

from fusewright.ops.cross_entropy.kernels import (
    FLOAT32_MIN,
    apply_softcap,
    load_labels,
    logit_grads,
    row_losses,
)
from fusewright.runtime.language import Constants, Pointer, Scalar, block_indices

_RESCALE_THRESHOLD = tl.constexpr(30.0)  # how far a logit may exceed `shift` before the row is rescaled


@triton.jit(do_not_specialize=["n_rows"])
def linear_cross_entropy_kernel(
    logits: Pointer, target: Pointer, grad_losses: Pointer, losses: Pointer, predictions: Pointer,
    n_rows: Scalar, GRAD_SCALE: tl.constexpr, LOSS: Constants, TILE: Constants,
) -> None:  # fmt: skip
    """Unless GRAD_SCALE is 0, the logits become their gradient, times it and the optional `grad_losses`."""
    m = block_indices(tl.program_id(0), TILE.block_m)[:, None]
    logits += m * LOSS.n_cols
    label, active, valid = load_labels(target, m, n_rows, LOSS)
    row_mask = active if predictions is None else m < n_rows
    loss, row_max, log_sum, argmax = row_losses(logits, 1, label, active, valid, row_mask, LOSS, TILE)
    tl.store(losses + m, loss, mask=m < n_rows)
    if predictions is not None:
        tl.store(predictions + m, argmax, mask=m < n_rows)
    if GRAD_SCALE > 0:
        grad_loss = tl.full(m.shape, GRAD_SCALE, tl.float32)
        if grad_losses is not None:
            grad_loss *= tl.load(grad_losses + m, mask=m < n_rows)
        tl.debug_barrier()  # every thread has read the label's logit
        NUM_N_BLOCKS: tl.constexpr = (LOSS.n_cols + TILE.block_n - 1) // TILE.block_n
        for step in range(NUM_N_BLOCKS):  # in reverse, since the end of the row is most likely to be cached
            n = tl.arange(0, TILE.block_n)[None, :] + (NUM_N_BLOCKS - 1 - step) * TILE.block_n
            tile = tl.load(logits + n, mask=active & (n < LOSS.n_cols), other=0.0)
            tl.store(
                logits + n,
                logit_grads(tile, n, label, active, valid, row_max, log_sum, grad_loss, LOSS),
                mask=(m < n_rows) & (n < LOSS.n_cols),
            )


@triton.jit(do_not_specialize=["n_rows"])
def linear_cross_entropy_one_pass_kernel(
    logits: Pointer, target: Pointer, grad_losses: Pointer, losses: Pointer, row_scales: Pointer,
    n_rows: Scalar, LOSS: Constants, TILE: Constants,
) -> None:  # fmt: skip
    """One row per program. Its gradient is what is left in `logits`, times `row_scales`. No smoothing."""
    m, lanes = tl.program_id(0).to(tl.int64), tl.arange(0, TILE.block_n)
    logits += m * LOSS.n_cols
    label, active, valid = load_labels(target, m, n_rows, LOSS)
    z_label, label_dsoftcap = apply_softcap(tl.load(logits + label, mask=valid, other=0.0), LOSS)
    shift, lane_sum = tl.maximum(z_label, FLOAT32_MIN), tl.zeros((TILE.block_n,), tl.float32)
    prefetched = tl.load(logits + lanes, mask=active & (lanes < LOSS.n_cols), other=0.0)
    for start in range(0, LOSS.n_cols, TILE.block_n):
        n = lanes + start
        z, dsoftcap = apply_softcap(prefetched, LOSS)
        prefetched = tl.load(
            logits + n + TILE.block_n, mask=active & (n + TILE.block_n < LOSS.n_cols), other=0.0
        )
        z = tl.where(active & (n < LOSS.num_classes) & (n != label), z, -float("inf"))
        tile_max = tl.max(z)  # also a barrier, between reading the label's logit and overwriting it
        if tile_max > shift + _RESCALE_THRESHOLD:  # rare: the label is very unlikely
            alpha = tl.exp(shift - tile_max)
            for earlier in range(0, start, TILE.block_n):
                tl.store(logits + earlier + lanes, tl.load(logits + earlier + lanes) * alpha)
            shift, lane_sum = tile_max, lane_sum * alpha
        p = tl.exp(z - shift)
        lane_sum += p
        tl.store(logits + n, p * dsoftcap, mask=n < LOSS.n_cols)

    non_label_sum = tl.sum(lane_sum)
    row_sum = non_label_sum + tl.exp(z_label - shift)
    grad_loss = 1.0 if grad_losses is None else tl.load(grad_losses + m)
    if_not_valid = tl.where(active, float("nan"), 0.0)
    tl.debug_barrier()
    tl.store(logits + label, -non_label_sum * label_dsoftcap, mask=valid)
    tl.store(losses + m, tl.where(valid, (shift - z_label) + tl.log(row_sum), if_not_valid))
    tl.store(row_scales + m, tl.where(valid, grad_loss / row_sum, if_not_valid))
