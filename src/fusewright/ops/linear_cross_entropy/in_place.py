"""From a chunk's logits to its losses, and in place to the logits' gradient.

The general kernel reads a row twice, since no probability is known before the row's sum is. But the
products that follow can scale a row for next to nothing. So where the dtype has the range for it, one
pass stores exp(z − z[label]) as it goes, and leaves the division by the sum to them.
"""

import triton
import triton.language as tl

from fusewright.ops.cross_entropy.kernels import LOWEST, capped, load_labels, scan_rows, slopes
from fusewright.runtime.language import Constants, Pointer, Scalar, block_indices

_HEADROOM = tl.constexpr(30.0)  # how far a logit may be above the one that the exponentials are relative to


@triton.jit(do_not_specialize=["rows"])
def linear_cross_entropy_kernel(
    logits: Pointer, target: Pointer, weights: Pointer, losses: Pointer, predictions: Pointer, rows: Scalar,
    BOOST: tl.constexpr, L: Constants, TILE: Constants,
) -> None:  # fmt: skip
    """Unless BOOST is 0, the logits become their gradient, times that and the rows' `weights` if any."""
    m = block_indices(tl.program_id(0), TILE.rows)[:, None]
    logits, labels = logits + m * L.room, load_labels(target, m, rows, L)
    wanted = labels[1] if predictions is None else m < rows
    loss, peak, log_total, best = scan_rows(logits, 1, labels, wanted, L, TILE)
    tl.store(losses + m, loss, mask=m < rows)
    if predictions is not None:
        tl.store(predictions + m, best, mask=m < rows)
    if BOOST > 0:
        weight = tl.full(m.shape, BOOST, tl.float32)
        if weights is not None:
            weight *= tl.load(weights + m, mask=m < rows)
        tl.debug_barrier()  # every thread has read the label's logit
        PIECES: tl.constexpr = (L.room + TILE.columns - 1) // TILE.columns
        for done in range(PIECES):  # backwards, since the end of the row is the likeliest to be cached
            n = tl.arange(0, TILE.columns)[None, :] + (PIECES - 1 - done) * TILE.columns
            values = tl.load(logits + n, mask=labels[1] & (n < L.room), other=0.0)
            tl.store(
                logits + n,
                slopes(values, n, labels, peak, log_total, weight, L),
                mask=(m < rows) & (n < L.room),
            )


@triton.jit(do_not_specialize=["rows"])
def unnormalised_gradient_kernel(
    logits: Pointer, target: Pointer, weights: Pointer, losses: Pointer, scales: Pointer, rows: Scalar,
    L: Constants, TILE: Constants,
) -> None:  # fmt: skip
    """A block takes one row, whose gradient is what it leaves there times its `scales`. No smoothing."""
    m, i = tl.program_id(0).to(tl.int64), tl.arange(0, TILE.columns)
    logits += m * L.room
    label, counted, known = load_labels(target, m, rows, L)
    chosen, label_slope = capped(tl.load(logits + label, mask=known, other=0.0), L)
    base, others = tl.maximum(chosen, LOWEST), tl.zeros((TILE.columns,), tl.float32)
    ahead = tl.load(logits + i, mask=counted & (i < L.room), other=0.0)
    for start in range(0, L.room, TILE.columns):
        n = i + start
        z, slope = capped(ahead, L)
        ahead = tl.load(logits + n + TILE.columns, mask=counted & (n + TILE.columns < L.room), other=0.0)
        z = tl.where(counted & (n < L.classes) & (n != label), z, -float("inf"))
        top = tl.max(z)  # also a barrier, between reading the label's logit and overwriting it
        if top > base + _HEADROOM:  # rare: the label is very unlikely
            shrink = tl.exp(base - top)
            for earlier in range(0, start, TILE.columns):
                tl.store(logits + earlier + i, tl.load(logits + earlier + i) * shrink)
            base, others = top, others * shrink
        powers = tl.exp(z - base)
        others += powers
        tl.store(logits + n, powers * slope, mask=n < L.room)

    rest = tl.sum(others)
    total, weight = rest + tl.exp(chosen - base), 1.0 if weights is None else tl.load(weights + m)
    unknown = tl.where(counted, float("nan"), 0.0)
    tl.debug_barrier()
    tl.store(logits + label, -rest * label_slope, mask=known)
    tl.store(losses + m, tl.where(known, (base - chosen) + tl.log(total), unknown))
    tl.store(scales + m, tl.where(known, weight / total, unknown))
