"""For each chunk of tokens:  z = x @ weight.T + bias,  z ← dz in place,  dx = dz @ weight,  dw += dz.T @ x

These are three cuBLAS GEMMs, as without chunking. The logits and their gradient are rounded to the input
dtype, as PyTorch's are, but dx and dw stay float32 until the backward pass has scaled them. So in float16 a
mean over many tokens does not underflow before its loss scale is applied.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from fusewright.ops.common.linear import as_matrix
from fusewright.ops.cross_entropy.kernels import LossConfig, TileLimits, plan_reduction
from fusewright.ops.linear_cross_entropy import MIN_CHUNK_SIZE
from fusewright.ops.linear_cross_entropy.in_place import (
    linear_cross_entropy_kernel,
    linear_cross_entropy_one_pass_kernel,
)
from fusewright.runtime.allocation import allocator
from fusewright.runtime.language import Pointer, Scalar, block_indices
from fusewright.runtime.launch import Launch
from fusewright.runtime.layout import cdiv, clamp, without_autocast
from fusewright.runtime.op import Function

CHUNK_SIZE = 2048  # enough tokens for cuBLAS's full throughput
MAX_CHUNK_BYTES = 640 * 2**20  # of logits
ONE_PASS, TWO_PASS = TileLimits(4096, 8), TileLimits(8192, 16)


def choose_chunk_size(num_tokens: int, vocab_size: int, itemsize: int) -> int:
    preferred = max(CHUNK_SIZE, 2**24 // vocab_size)
    max_size = clamp(MAX_CHUNK_BYTES // (vocab_size * itemsize), MIN_CHUNK_SIZE, preferred) // 128 * 128
    num_chunks = cdiv(max(num_tokens, 1), max_size)
    return cdiv(cdiv(max(num_tokens, 1), num_chunks), 128) * 128  # so that the chunks are about equal


def grad_scale_of(dtype: torch.dtype) -> int:
    """The factor that keeps small probabilities in float16's range."""
    return 2**14 if dtype == torch.float16 else 1


@triton.jit
def scale_gradient_kernel(
    acc: Pointer, scale: Pointer, out: Pointer, numel: Scalar, BLOCK: tl.constexpr
) -> None:
    i = block_indices(tl.program_id(0), BLOCK)
    tl.store(out + i, tl.load(acc + i, mask=i < numel) * tl.load(scale), mask=i < numel)


def plan_chunk_losses(
    device: torch.device, config: LossConfig, chunk_sizes: tuple[int, ...], grad_scale: int, predict: bool
) -> Function:
    """A function that writes a chunk's losses, and turns its logits into `grad_scale` times their gradient.

    It returns per-row scales, `[tokens, 1]`, if the gradient has yet to be multiplied by them.
    """
    one_pass = grad_scale == 1 and config.num_classes >= 1024 and not config.smoothing and not predict
    kernel = linear_cross_entropy_one_pass_kernel if one_pass else linear_cross_entropy_kernel
    tile = (ONE_PASS if one_pass else TWO_PASS).tile(config.num_classes)
    fixed: dict[str, Any] = {"LOSS": config, "TILE": tile, "num_warps": tile.num_warps}
    if not one_pass:
        fixed["GRAD_SCALE"] = grad_scale
    launches = {n: Launch(kernel, (cdiv(n, tile.block_m),), device, n_rows=n, **fixed) for n in chunk_sizes}

    def run(logits: Tensor, target: Tensor, grad_losses: Any, losses: Tensor, argmax: Any) -> Tensor | None:
        row_scales = losses.new_empty(len(target), 1) if one_pass else None
        launches[len(target)](logits, target, grad_losses, losses, row_scales if one_pass else argmax)
        return row_scales

    return run


def plan(
    x: Tensor, weight: Tensor, bias: Tensor | None, target: Tensor, grad_losses: Tensor | None,
    ignore_index: int, reduction: str, smoothing: float, softcap: float | None, predict: bool,
    needs_grad_x: bool, needs_grad_weight: bool, needs_grad_bias: bool,
) -> Function:  # fmt: skip
    device, num_tokens, vocab_size = x.device, target.numel(), len(weight)
    needs = (needs_grad_x, needs_grad_weight, needs_grad_bias)
    config = LossConfig.of(vocab_size, cdiv(vocab_size, 16) * 16, ignore_index, smoothing, softcap)
    grad_scale = grad_scale_of(x.dtype)
    chunk_size = choose_chunk_size(num_tokens, vocab_size, x.itemsize)
    chunk_sizes = (chunk_size, num_tokens % chunk_size)
    chunk_losses = plan_chunk_losses(device, config, chunk_sizes, grad_scale * any(needs), predict)
    reduce = plan_reduction(target, reduction, config)
    new_logits = allocator((min(chunk_size, num_tokens), config.n_cols), x.dtype, device)
    new_losses = allocator(target.shape, torch.float32, device)
    new_predictions = allocator(target.shape if predict else (0,), torch.int64, device)
    new_dx, new_dw, new_dbias = (
        allocator(shape if need else (0,), torch.float32, device)
        for shape, need in zip((x.shape, weight.shape, (vocab_size,)), needs, strict=True)
    )

    def accumulate_grads(
        dz: Tensor, row_scales: Tensor | None, x: Tensor, weight: Tensor, chunk: slice, dx: Tensor,
        dw: Tensor, dbias: Tensor,
    ) -> None:  # fmt: skip
        if needs_grad_x:
            matmul_fp32(dz, weight, dx_chunk := as_matrix(dx)[chunk], accumulate=False)
            if row_scales is not None:
                dx_chunk *= row_scales
        if needs_grad_weight:
            scaled_x = x if row_scales is None else torch.mul(x, row_scales, out=torch.empty_like(x))
            matmul_fp32(dz.T, scaled_x, dw, accumulate=chunk.start > 0)
        if needs_grad_bias:
            coefficients = x.new_ones(1, len(x)) if row_scales is None else row_scales.T.to(x.dtype)
            matmul_fp32(coefficients, dz, dbias[None], accumulate=chunk.start > 0)

    @without_autocast
    def run(
        x: Tensor, weight: Tensor, bias: Tensor | None, target: Tensor, grad_losses: Any, *_: object
    ) -> tuple[Tensor, ...]:
        x, target, buffer = as_matrix(x), target.contiguous().view(-1), new_logits()
        losses, predictions, grads = new_losses(), new_predictions(), (new_dx(), new_dw(), new_dbias())
        unscale: Any = 1 / grad_scale
        if grad_losses is not None and num_tokens:
            amax = grad_losses.abs().max().clamp(min=1e-30)
            grad_losses, unscale = (grad_losses / amax).contiguous().view(-1), amax / grad_scale
        if not num_tokens:
            for grad in grads:
                grad.zero_()
        for start in range(0, num_tokens, chunk_size):
            chunk = slice(start, start + chunk_size)
            logits = buffer[: min(chunk_size, num_tokens - start), :vocab_size]
            if bias is None:
                torch.mm(x[chunk], weight.T, out=logits)
            else:
                torch.addmm(bias, x[chunk], weight.T, out=logits)
            grad_chunk = None if grad_losses is None else grad_losses[chunk]
            argmax = predictions.view(-1)[chunk] if predict else None
            row_scales = chunk_losses(buffer, target[chunk], grad_chunk, losses.view(-1)[chunk], argmax)
            accumulate_grads(logits, row_scales, x[chunk], weight, chunk, *grads)
        loss, divisor = reduce(losses, target)
        return loss, predictions, unscale / divisor, *grads

    return run


def matmul_fp32(a: Tensor, b: Tensor, out: Tensor, *, accumulate: bool) -> None:
    """Write or add `a @ b` to the float32 `out`, without rounding it to the input dtype first."""
    options: dict[str, Any] = {"out": out}
    if a.dtype != torch.float32 and a.is_cuda and not torch.version.hip:
        options["out_dtype"] = torch.float32
    else:
        a, b = a.float(), b.float()
    if accumulate:
        torch.addmm(out, a, b, **options)
    else:
        torch.mm(a, b, **options)


def plan_scale_gradient(acc: Tensor, scale: Tensor, dtype: torch.dtype) -> Function:
    numel, new_out = acc.numel(), allocator(acc.shape, dtype, acc.device)
    launch = Launch(
        scale_gradient_kernel, (cdiv(numel, 2048),), acc.device, numel=numel, BLOCK=2048, num_warps=8
    )

    def run(acc: Tensor, scale: Tensor, dtype: torch.dtype) -> Tensor:
        out = new_out()
        launch(acc, scale, out)
        return out

    return run
