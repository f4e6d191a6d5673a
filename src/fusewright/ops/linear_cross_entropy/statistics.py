"""A frozen LM head with what trainers want of each token: its label's log-probability, and some metrics.

Row i of dx depends on token i's loss alone, so it can be computed now and weighted in the backward pass.
That takes two GEMMs for any objective, where recomputing the logits takes three.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from fusewright.ops.cross_entropy.kernels import (
    LossConfig,
    apply_softcap,
    load_labels,
    logit_grads,
    row_losses,
)
from fusewright.ops.linear_cross_entropy.kernels import (
    TWO_PASS,
    choose_chunk_size,
    grad_scale_of,
    matmul_fp32,
)
from fusewright.runtime.language import Constants, Pointer, Scalar, block_indices
from fusewright.runtime.launch import Launch
from fusewright.runtime.layout import cdiv, without_autocast


class TokenStatistics(NamedTuple):
    log_probs: Tensor
    entropy: Tensor
    mean_logits: Tensor
    predictions: Tensor
    grad_x: Tensor | None  # float32; row i is the gradient of `log_probs[i]`


@triton.jit(do_not_specialize=["n_rows"])
def token_statistics_kernel(
    logits: Pointer, target: Pointer, log_probs: Pointer, entropy: Pointer, mean_logits: Pointer,
    predictions: Pointer, n_rows: Scalar, GRAD_SCALE: tl.constexpr, LOSS: Constants, TILE: Constants,
) -> None:  # fmt: skip
    """Unless GRAD_SCALE is 0, the logits become the gradient of `log_probs`, times it."""
    m = block_indices(tl.program_id(0), TILE.block_m)[:, None]
    logits += m * LOSS.n_cols
    label, active, valid = load_labels(target, m, n_rows, LOSS)
    loss, row_max, log_sum, argmax = row_losses(logits, 1, label, active, valid, m < n_rows, LOSS, TILE)
    tl.store(log_probs + m, -loss, mask=m < n_rows)
    tl.store(predictions + m, argmax, mask=m < n_rows)
    tl.debug_barrier()  # every thread has read the label's logit

    lane_entropy = tl.zeros((TILE.block_m, TILE.block_n), tl.float32)
    lane_sum, grad_loss = tl.zeros_like(lane_entropy), tl.full(m.shape, -GRAD_SCALE, tl.float32)
    NUM_N_BLOCKS: tl.constexpr = (LOSS.n_cols + TILE.block_n - 1) // TILE.block_n
    for step in range(NUM_N_BLOCKS):  # in reverse, since the end of the row is most likely to be cached
        n = tl.arange(0, TILE.block_n)[None, :] + (NUM_N_BLOCKS - 1 - step) * TILE.block_n
        mask = (m < n_rows) & (n < LOSS.n_cols)
        tile = tl.load(logits + n, mask=mask, other=0.0)
        z = apply_softcap(tile, LOSS)[0]
        log_p = z - row_max - log_sum
        lane_entropy -= tl.where(n < LOSS.num_classes, tl.exp(log_p) * log_p, 0.0)
        lane_sum += tl.where(n < LOSS.num_classes, z, 0.0)
        if GRAD_SCALE > 0:
            grads = logit_grads(tile, n, label, active, valid, row_max, log_sum, grad_loss, LOSS)
            tl.store(logits + n, grads, mask=mask)
    tl.store(entropy + m, tl.sum(lane_entropy, 1, keep_dims=True), mask=m < n_rows)
    tl.store(mean_logits + m, tl.sum(lane_sum, 1, keep_dims=True) / LOSS.num_classes, mask=m < n_rows)


@without_autocast
def token_statistics(
    x: Tensor, weight: Tensor, target: Tensor, softcap: float | None, needs_grad_x: bool
) -> TokenStatistics:
    """Of the logits `x weightᵀ`, for `x[tokens, hidden_size]`. Autograd must not be recording."""
    num_tokens, vocab_size, target = len(x), len(weight), target.contiguous()
    config = LossConfig.of(vocab_size, cdiv(vocab_size, 16) * 16, -100, 0.0, softcap)
    tile, grad_scale = TWO_PASS.tile(vocab_size), grad_scale_of(x.dtype) * needs_grad_x
    fixed = {"GRAD_SCALE": grad_scale, "LOSS": config, "TILE": tile, "num_warps": tile.num_warps}
    chunk_size = choose_chunk_size(num_tokens, vocab_size, x.itemsize)
    buffer = x.new_empty(min(chunk_size, num_tokens), config.n_cols)
    log_probs, entropy, mean_logits = (x.new_empty(num_tokens, dtype=torch.float32) for _ in range(3))
    outputs = log_probs, entropy, mean_logits, x.new_empty(num_tokens, dtype=torch.int64)
    grad_x = x.new_empty(x.shape, dtype=torch.float32) if needs_grad_x else None
    for start in range(0, num_tokens, chunk_size):
        chunk, rows = slice(start, start + chunk_size), min(chunk_size, num_tokens - start)
        logits = torch.mm(x[chunk], weight.T, out=buffer[:rows, :vocab_size])
        launch = Launch(token_statistics_kernel, (cdiv(rows, tile.block_m),), x.device, n_rows=rows, **fixed)
        launch(buffer, target[chunk], *(output[chunk] for output in outputs))
        if grad_x is not None:
            matmul_fp32(logits, weight, grad_x[chunk], accumulate=False)
    return TokenStatistics(
        *outputs, grad_x.div_(grad_scale) if grad_x is not None and grad_scale > 1 else grad_x
    )
