"""Sinkhorn-Knopp: a row softmax, then alternating column and row normalisation, in float32 registers.

PyTorch takes three launches per step, and saves every step for backward. Here forward and backward are one
launch each, and only the logits are saved. A tile is `[matrices, rows, columns]` and belongs to one warp, so
no step needs a barrier.
"""

import math
from typing import Any, NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from fusewright.runtime.allocation import allocator
from fusewright.runtime.language import Block, Constants, Pointer, Scalar, block_indices
from fusewright.runtime.launch import Launch
from fusewright.runtime.layout import cdiv, next_power_of_2
from fusewright.runtime.op import Function
from fusewright.runtime.target import INTERPRETER, target_of

_SEGMENT_ITERS = tl.constexpr(5)  # iterations that the backward pass holds in registers at a time


class Config(NamedTuple):
    """Each program takes `block_m` matrices of `n` × `n`."""

    n: int
    padded_n: int
    block_m: int

    @staticmethod
    def of(x: Tensor) -> "Config":
        n = x.shape[-2]
        padded_n, tile_elements = next_power_of_2(n), 4096 if target_of(x.device) == INTERPRETER else 64
        return Config(n, padded_n, max(tile_elements // padded_n**2, 1))


@triton.jit
def matrix_indices(CFG: Constants) -> tl.tuple:
    """This program's token, row and column indices, which broadcast to its tile."""
    k = tl.arange(0, CFG.padded_n)
    return block_indices(tl.program_id(0), CFG.block_m)[:, None, None], k[None, :, None], k[None, None, :]


@triton.jit
def sinkhorn_tile(logits: Block, iters: Scalar, eps: Scalar, CFG: Constants) -> Block:
    _, initial = _softmax(logits, eps, CFG)
    matrix, _ = _normalize(initial, eps, 1)
    return _iterate(matrix, iters - 1, eps)


@triton.jit
def sinkhorn_tile_backward(grad: Block, logits: Block, iters: Scalar, eps: Scalar, CFG: Constants) -> Block:
    """The gradient of the logits. `grad` must be 0 in the padding.

    It backpropagates through one segment of iterations at a time, and recomputes each from the start.
    """
    softmax, initial = _softmax(logits, eps, CFG)
    first, first_denom = _normalize(initial, eps, 1)
    for done in range(0, iters - 1, _SEGMENT_ITERS):
        end = iters - 1 - done
        begin = tl.maximum(end - _SEGMENT_ITERS, 0)
        matrix = _iterate(first, begin, eps)
        matrices: tl.tuple = ()
        denoms: tl.tuple = ()
        for k in tl.static_range(2 * _SEGMENT_ITERS):
            matrix, denom = _normalize(matrix, eps, 2 - k % 2)
            matrices += (matrix,)
            denoms += (denom,)
        for k in tl.static_range(2 * _SEGMENT_ITERS - 1, -1, -1):
            grad_input = _normalize_backward(grad, matrices[k], denoms[k], 2 - k % 2)
            grad = tl.where(begin + k // 2 < end, grad_input, grad)
    grad = _normalize_backward(grad, first, first_denom, 1)
    return softmax * _normalize_backward(grad, softmax, 1.0, 2)


@triton.jit
def _softmax(logits: Block, eps: Scalar, CFG: Constants) -> tl.tuple:
    """Return softmax, and softmax + eps padded with the identity so that no row or column sums to 0."""
    _, i, j = matrix_indices(CFG)
    logits = tl.where(j < CFG.n, logits, -float("inf"))
    softmax, _ = _normalize(tl.exp(logits - tl.max(logits, 2, keep_dims=True)), 0.0, 2)
    return softmax, tl.where((i < CFG.n) & (j < CFG.n), softmax + eps, (i == j).to(tl.float32))


@triton.jit
def _iterate(matrix: Block, iters: Scalar, eps: Scalar) -> Block:
    for _ in range(iters):
        matrix /= tl.sum(matrix, 2, keep_dims=True) + eps
        matrix /= tl.sum(matrix, 1, keep_dims=True) + eps
    return matrix


@triton.jit
def _normalize(matrix: Block, eps: Scalar, AXIS: tl.constexpr) -> tl.tuple:
    denom = tl.sum(matrix, AXIS, keep_dims=True) + eps
    return matrix / denom, denom


@triton.jit
def _normalize_backward(grad: Block, normalized: Block, denom: Block, AXIS: tl.constexpr) -> Block:
    return (grad - tl.sum(grad * normalized, AXIS, keep_dims=True)) / denom


@triton.jit(do_not_specialize=["num_tokens", "iters"])
def sinkhorn_kernel(
    logits: Pointer, out: Pointer, num_tokens: Scalar, iters: Scalar, eps: Scalar, CFG: Constants
) -> None:
    tokens, i, j = matrix_indices(CFG)
    offsets, mask = (tokens * CFG.n + i) * CFG.n + j, (tokens < num_tokens) & (i < CFG.n) & (j < CFG.n)
    logits_tile = tl.load(logits + offsets, mask=mask, other=0.0).to(tl.float32)
    tl.store(out + offsets, sinkhorn_tile(logits_tile, iters, eps, CFG), mask=mask)


@triton.jit(do_not_specialize=["num_tokens", "iters"])
def sinkhorn_backward_kernel(
    grad: Pointer,
    logits: Pointer,
    out: Pointer,
    num_tokens: Scalar,
    iters: Scalar,
    eps: Scalar,
    CFG: Constants,
) -> None:
    tokens, i, j = matrix_indices(CFG)
    offsets, mask = (tokens * CFG.n + i) * CFG.n + j, (tokens < num_tokens) & (i < CFG.n) & (j < CFG.n)
    grad_tile = tl.load(grad + offsets, mask=mask, other=0.0).to(tl.float32)
    logits_tile = tl.load(logits + offsets, mask=mask, other=0.0).to(tl.float32)
    tl.store(out + offsets, sinkhorn_tile_backward(grad_tile, logits_tile, iters, eps, CFG), mask=mask)


def sinkhorn_launch(kernel: Any, x: Tensor, iters: int, eps: float, **fixed: Any) -> Launch:
    """A `Launch` for a kernel that runs Sinkhorn on one n × n matrix per token of `x[..., n, :]`."""
    config, num_tokens = Config.of(x), math.prod(x.shape[:-2])
    common = {"num_tokens": num_tokens, "iters": int(iters), "eps": float(eps), "CFG": config}
    return Launch(kernel, (cdiv(num_tokens, config.block_m),), x.device, num_warps=1, **common, **fixed)


def plan(logits: Tensor, iters: int, eps: float) -> Function:
    launch = sinkhorn_launch(sinkhorn_kernel, logits, iters, eps)
    new_out = allocator(logits.shape, logits.dtype, logits.device)

    def run(logits: Tensor, iters: int, eps: float) -> Tensor:
        out = new_out()
        launch(logits.contiguous(), out)
        return out

    return run


def plan_backward(grad: Tensor, logits: Tensor, iters: int, eps: float) -> Function:
    launch = sinkhorn_launch(sinkhorn_backward_kernel, logits, iters, eps)
    new_out = allocator(logits.shape, logits.dtype, logits.device)

    def run(grad: Tensor, logits: Tensor, iters: int, eps: float) -> Tensor:
        out = new_out()
        launch(grad.contiguous(), logits.contiguous(), out)
        return out

    return run
