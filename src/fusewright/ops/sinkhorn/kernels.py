"""A softmax over rows, and then columns and rows normalised in turn, in registers and in float32.

PyTorch takes three launches a step, and stores every step for the gradient. Here each direction is one
launch, and only the logits are saved. Blocks are `[matrices, rows, columns]`, and belong to one warp,
so that no step needs a barrier.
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

_KEPT = tl.constexpr(5)  # iterations that the backward pass holds in registers at a time


class Squares(NamedTuple):
    """A block of `matrices` matrices of `n` by `n`."""

    n: int
    padded: int
    matrices: int

    @staticmethod
    def of(x: Tensor) -> "Squares":
        n = x.shape[-2]
        padded, elements = next_power_of_2(n), 4096 if target_of(x.device) == INTERPRETER else 64
        return Squares(n, padded, max(elements // padded**2, 1))


@triton.jit
def square_axes(M: Constants) -> tl.tuple:
    """This block's matrices, and the rows and columns of one."""
    k = tl.arange(0, M.padded)
    return block_indices(tl.program_id(0), M.matrices)[:, None, None], k[None, :, None], k[None, None, :]


@triton.jit
def balance(logits: Block, iters: Scalar, eps: Scalar, M: Constants) -> Block:
    matrix, _ = _normalise(_softmax(logits, eps, M)[1], eps, 1)
    return _iterate(matrix, iters - 1, eps)


@triton.jit
def balance_backward(grad: Block, logits: Block, iters: Scalar, eps: Scalar, M: Constants) -> Block:
    """The gradient of the logits. `grad` must be 0 in the padding.

    It goes back through the iterations a few at a time, and reaches each few again from the start.
    """
    softmax, start = _softmax(logits, eps, M)
    first, first_total = _normalise(start, eps, 1)
    for done in range(0, iters - 1, _KEPT):
        end = iters - 1 - done
        begin = tl.maximum(end - _KEPT, 0)
        matrix = _iterate(first, begin, eps)
        steps: tl.tuple = ()
        for k in tl.static_range(2 * _KEPT):
            matrix, total = _normalise(matrix, eps, 2 - k % 2)
            steps += ((matrix, total),)
        for k in tl.static_range(2 * _KEPT - 1, -1, -1):
            earlier = _normalise_backward(grad, steps[k][0], steps[k][1], 2 - k % 2)
            grad = tl.where(begin + k // 2 < end, earlier, grad)
    grad = _normalise_backward(grad, first, first_total, 1)
    return softmax * _normalise_backward(grad, softmax, 1.0, 2)


@triton.jit
def _softmax(logits: Block, eps: Scalar, M: Constants) -> tl.tuple:
    """The softmax, and the same plus eps. The latter is padded as an identity, so that no sum is 0."""
    _, i, j = square_axes(M)
    logits = tl.where(j < M.n, logits, -float("inf"))
    softmax, _ = _normalise(tl.exp(logits - tl.max(logits, 2, keep_dims=True)), 0.0, 2)
    return softmax, tl.where((i < M.n) & (j < M.n), softmax + eps, (i == j).to(tl.float32))


@triton.jit
def _iterate(matrix: Block, times: Scalar, eps: Scalar) -> Block:
    for _ in range(times):
        matrix /= tl.sum(matrix, 2, keep_dims=True) + eps
        matrix /= tl.sum(matrix, 1, keep_dims=True) + eps
    return matrix


@triton.jit
def _normalise(matrix: Block, eps: Scalar, AXIS: tl.constexpr) -> tl.tuple:
    total = tl.sum(matrix, AXIS, keep_dims=True) + eps
    return matrix / total, total


@triton.jit
def _normalise_backward(grad: Block, result: Block, total: Block, AXIS: tl.constexpr) -> Block:
    return (grad - tl.sum(grad * result, AXIS, keep_dims=True)) / total


@triton.jit(do_not_specialize=["tokens", "iters"])
def sinkhorn_kernel(
    logits: Pointer, out: Pointer, tokens: Scalar, iters: Scalar, eps: Scalar, M: Constants
) -> None:
    t, i, j = square_axes(M)
    place, inside = (t * M.n + i) * M.n + j, (t < tokens) & (i < M.n) & (j < M.n)
    values = tl.load(logits + place, mask=inside, other=0.0).to(tl.float32)
    tl.store(out + place, balance(values, iters, eps, M), mask=inside)


@triton.jit(do_not_specialize=["tokens", "iters"])
def sinkhorn_backward_kernel(
    grad: Pointer, logits: Pointer, out: Pointer, tokens: Scalar, iters: Scalar, eps: Scalar, M: Constants
) -> None:
    t, i, j = square_axes(M)
    place, inside = (t * M.n + i) * M.n + j, (t < tokens) & (i < M.n) & (j < M.n)
    upstream = tl.load(grad + place, mask=inside, other=0.0).to(tl.float32)
    values = tl.load(logits + place, mask=inside, other=0.0).to(tl.float32)
    tl.store(out + place, balance_backward(upstream, values, iters, eps, M), mask=inside)


def launch_on_squares(kernel: Any, x: Tensor, iters: int, eps: float, **fixed: Any) -> Launch:
    """For a kernel with one matrix for each token of `x[..., n, :]`."""
    squares, tokens = Squares.of(x), math.prod(x.shape[:-2])
    steps = {"tokens": tokens, "iters": int(iters), "eps": float(eps), "M": squares}
    return Launch(kernel, (cdiv(tokens, squares.matrices),), x.device, num_warps=1, **steps, **fixed)


def plan(logits: Tensor, iters: int, eps: float) -> Function:
    launch = launch_on_squares(sinkhorn_kernel, logits, iters, eps)
    new_out = allocator(logits.shape, logits.dtype, logits.device)

    def run(logits: Tensor, *_: object) -> Tensor:
        out = new_out()
        launch(logits.contiguous(), out)
        return out

    return run


def plan_backward(_: Tensor, logits: Tensor, iters: int, eps: float) -> Function:
    launch = launch_on_squares(sinkhorn_backward_kernel, logits, iters, eps)
    new_out = allocator(logits.shape, logits.dtype, logits.device)

    def run(grad: Tensor, logits: Tensor, *_: object) -> Tensor:
        out = new_out()
        launch(grad.contiguous(), logits.contiguous(), out)
        return out

    return run
