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
from fusewright.ops.cross_entropy.kernels import Loss, Tile, reducer
from fusewright.ops.linear_cross_entropy import LEAST_CHUNK
from fusewright.ops.linear_cross_entropy.in_place import (
    linear_cross_entropy_kernel,
    unnormalised_gradient_kernel,
)
from fusewright.runtime.allocation import allocator
from fusewright.runtime.language import Pointer, Scalar, block_indices
from fusewright.runtime.launch import Launch
from fusewright.runtime.layout import cdiv, clamp, without_autocast
from fusewright.runtime.op import Function

CHUNK, CHUNK_BYTES = 2048, 640 * 2**20  # tokens enough for cuBLAS's full speed, if their logits fit in this
ONE_PASS, TWO_PASSES = (4096, 8), (8192, 16)  # the most columns and warps of a block


def chunk_size(tokens: int, classes: int, itemsize: int) -> int:
    most = clamp(CHUNK_BYTES // (classes * itemsize), LEAST_CHUNK, max(CHUNK, 2**24 // classes)) // 128 * 128
    return cdiv(cdiv(max(tokens, 1), cdiv(max(tokens, 1), most)), 128) * 128  # so that they are about equal


@triton.jit
def scale_gradient_kernel(
    sums: Pointer, factor: Pointer, out: Pointer, count: Scalar, BLOCK: tl.constexpr
) -> None:
    i = block_indices(tl.program_id(0), BLOCK)
    tl.store(out + i, tl.load(sums + i, mask=i < count) * tl.load(factor), mask=i < count)


def plan_losses(x: Tensor, loss: Loss, sizes: tuple[int, ...], boost: int, predict: bool) -> Function:
    """For chunks of these sizes: a function that turns logits into `boost` times their gradient.

    It returns a column of scales, if the gradient has yet to be multiplied by them.
    """
    in_range = boost == 1 and loss.classes >= 1024 and not loss.smoothing and not predict
    kernel, tile = (
        (unnormalised_gradient_kernel, Tile.of(loss.classes, *ONE_PASS))
        if in_range
        else (linear_cross_entropy_kernel, Tile.of(loss.classes, *TWO_PASSES))
    )
    fixed = {"L": loss, "TILE": tile, "num_warps": tile.warps, **({} if in_range else {"BOOST": boost})}
    device = x.device
    launches = {rows: Launch(kernel, (cdiv(rows, tile.rows),), device, rows=rows, **fixed) for rows in sizes}

    def run(logits: Tensor, target: Tensor, weights: Any, losses: Tensor, best: Any) -> Tensor | None:
        scales = losses.new_empty(len(target), 1) if in_range else None
        launches[len(target)](logits, target, weights, losses, scales if in_range else best)
        return scales

    return run


def plan(
    x: Tensor, weight: Tensor, _: Tensor | None, target: Tensor, __: Tensor | None, *rest: Any
) -> Function:
    ignore_index, reduction, smoothing, softcap, predict, *needs = rest
    device, tokens, classes = x.device, target.numel(), len(weight)
    loss = Loss.of(classes, cdiv(classes, 16) * 16, ignore_index, smoothing, softcap)
    boost = 2**14 if x.dtype == torch.float16 else 1  # which keeps small probabilities in float16's range
    size, reduce = chunk_size(tokens, classes, x.itemsize), reducer(target, reduction, loss)
    find_losses = plan_losses(x, loss, (size, tokens % size), boost * any(needs), predict)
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
        losses, predictions, sums = new_losses(), new_predictions(), [new() for new in new_sums]
        unit: Any = 1 / boost
        if upstream is not None and tokens:
            largest = upstream.abs().max().clamp(min=1e-30)
            upstream, unit = (upstream / largest).contiguous().view(-1), largest / boost
        if not tokens:
            sums = [total.zero_() for total in sums]
        for start in range(0, tokens, size):
            chunk = slice(start, start + size)
            logits = buffer[: min(size, tokens - start), :classes]
            if bias is None:
                torch.mm(x[chunk], weight.T, out=logits)
            else:
                torch.addmm(bias, x[chunk], weight.T, out=logits)
            weights = None if upstream is None else upstream[chunk]
            best = predictions.view(-1)[chunk] if predict else None
            scales = find_losses(buffer, target[chunk], weights, losses.view(-1)[chunk], best)
            _add_gradients(logits, scales, x[chunk], weight, chunk, sums, needs)
        result, divisor = reduce(losses, target)
        return result, predictions, unit / divisor, *sums

    return run


def _add_gradients(
    dz: Tensor,
    scales: Tensor | None,
    x: Tensor,
    weight: Tensor,
    chunk: slice,
    sums: list[Tensor],
    needs: list[bool],
) -> None:
    """One chunk's share of the sums for x, the weight and the bias."""
    if needs[0]:
        _product(dz, weight, for_x := as_matrix(sums[0])[chunk], add=False)
        if scales is not None:
            for_x *= scales
    if needs[1]:
        scaled = x if scales is None else torch.mul(x, scales, out=torch.empty_like(x))
        _product(dz.T, scaled, sums[1], add=chunk.start > 0)
    if needs[2]:
        ones = x.new_ones(1, len(x)) if scales is None else scales.T.to(x.dtype)
        _product(ones, dz, sums[2][None], add=chunk.start > 0)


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
