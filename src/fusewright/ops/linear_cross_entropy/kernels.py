"""For each chunk of tokens:  z = x @ weight.T + bias,  z ← dz in place,  dx = dz @ weight,  dw += dz.T @ x

The products are cuBLAS's, and there are three, as without chunks. The logits and their gradient are
rounded to the input's dtype, as PyTorch's are, but dx and dw stay float32 until the backward pass has
scaled them. So in float16 a mean over many tokens does not underflow before its loss scale is applied.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from fusewright.ops.common.linear import as_matrix
from fusewright.ops.cross_entropy.kernels import Loss, Tile, load_labels, reducer, scan_rows, slopes
from fusewright.runtime.language import Constants, Pointer, Scalar, span
from fusewright.runtime.launch import Launch
from fusewright.runtime.layout import cdiv, clamp, without_autocast
from fusewright.runtime.op import Function
from fusewright.runtime.shortcuts import allocator

CHUNK, CHUNK_BYTES = 2048, 640 * 2**20  # tokens enough for cuBLAS's full speed, if their logits fit in this
IN_PLACE = (8192, 16)  # the most columns and warps of a block


def chunk_size(tokens: int, classes: int, itemsize: int) -> int:
    most = clamp(CHUNK_BYTES // (classes * itemsize), 128, max(CHUNK, 2**24 // classes)) // 128 * 128
    return cdiv(cdiv(max(tokens, 1), cdiv(max(tokens, 1), most)), 128) * 128  # so that they are about equal


@triton.jit(do_not_specialize=["rows"])
def linear_cross_entropy_kernel(
    logits: Pointer, target: Pointer, weights: Pointer, losses: Pointer, predictions: Pointer, rows: Scalar,
    BOOST: tl.constexpr, L: Constants, TILE: Constants,
) -> None:  # fmt: skip
    """Unless BOOST is 0, the logits become their gradient, times that and the rows' `weights` if any."""
    m = span(tl.program_id(0), TILE.rows)[:, None]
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


@triton.jit
def scale_gradient_kernel(
    sums: Pointer, factor: Pointer, out: Pointer, count: Scalar, BLOCK: tl.constexpr
) -> None:
    i = span(tl.program_id(0), BLOCK)
    tl.store(out + i, tl.load(sums + i, mask=i < count) * tl.load(factor), mask=i < count)


def plan(
    x: Tensor, weight: Tensor, _: Tensor | None, target: Tensor, upstream: Tensor | None, *rest: Any
) -> Function:
    ignore_index, reduction, smoothing, softcap, predict, *needs = rest
    device, tokens, classes = x.device, target.numel(), len(weight)
    loss, tile = (
        Loss.of(classes, cdiv(classes, 16) * 16, ignore_index, smoothing, softcap),
        Tile.of(classes, *IN_PLACE),
    )
    boost = 2**14 if x.dtype == torch.float16 else 1  # which keeps small probabilities in float16's range
    size, reduce = chunk_size(tokens, classes, x.itemsize), reducer(target, reduction, loss)
    fixed = {"BOOST": boost * any(needs), "L": loss, "TILE": tile, "num_warps": tile.warps}
    launches = {
        rows: Launch(linear_cross_entropy_kernel, (cdiv(rows, tile.rows),), device, rows=rows, **fixed)
        for rows in (size, tokens % size)
    }
    new_logits = allocator((min(size, tokens), loss.room), x.dtype, device)
    new_losses = allocator(target.shape, torch.float32, device)
    new_predictions = allocator(target.shape if predict else (0,), torch.int64, device)
    new_sums = [
        allocator(shape if need else (0,), torch.float32, device)
        for shape, need in zip((x.shape, weight.shape, (classes,)), needs, strict=True)
    ]

    @without_autocast
    def run(
        x: Tensor, weight: Tensor, bias: Tensor | None, target: Tensor, upstream: Any, *_: object
    ) -> tuple[Tensor, ...]:
        x, target, buffer = as_matrix(x), target.contiguous().view(-1), new_logits()
        losses, predictions, (for_x, for_weight, for_bias) = (
            new_losses(),
            new_predictions(),
            [new() for new in new_sums],
        )
        unit: Any = 1 / boost
        if upstream is not None and tokens:
            largest = upstream.abs().max().clamp(min=1e-30)
            upstream, unit = (upstream / largest).contiguous().view(-1), largest / boost
        for_bias.zero_()
        if not tokens:
            for_weight.zero_()
        for start in range(0, tokens, size):
            chunk = slice(start, start + size)
            rows = x[chunk]
            logits = buffer[: len(rows), :classes]
            if bias is None:
                torch.mm(rows, weight.T, out=logits)
            else:
                torch.addmm(bias, rows, weight.T, out=logits)
            weights, best = (
                None if upstream is None else upstream[chunk],
                predictions.view(-1)[chunk] if predict else None,
            )
            launches[len(rows)](buffer, target[chunk], weights, losses.view(-1)[chunk], best)
            if needs[0]:
                _product(logits, weight, as_matrix(for_x)[chunk], add=False)
            if needs[1]:
                _product(logits.T, rows, for_weight, add=start > 0)
            if needs[2]:
                for_bias += logits.sum(0, dtype=torch.float32)
        result, divisor = reduce(losses, target)
        return result, predictions, unit / divisor, for_x, for_weight, for_bias

    return run


def _product(a: Tensor, b: Tensor, out: Tensor, *, add: bool) -> None:
    """`a @ b`, written or added to the float32 `out` without being rounded on the way."""
    options: dict[str, Any] = {"out": out}
    if a.dtype != torch.float32 and a.is_cuda and not torch.version.hip:
        options["out_dtype"] = torch.float32
    else:
        a, b = a.float(), b.float()
    if add:
        torch.addmm(out, a, b, **options)
    else:
        torch.mm(a, b, **options)


def plan_scaled(sums: Tensor, _: Tensor, dtype: torch.dtype) -> Function:
    count, new_out = sums.numel(), allocator(sums.shape, dtype, sums.device)
    launch = Launch(
        scale_gradient_kernel, (cdiv(count, 2048),), sums.device, count=count, BLOCK=2048, num_warps=8
    )

    def run(sums: Tensor, factor: Tensor, _: torch.dtype) -> Tensor:
        out = new_out()
        launch(sums, factor, out)
        return out

    return run
