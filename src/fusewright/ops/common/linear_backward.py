"""All three gradients of a small `x @ w.T + bias`, in one launch.

cuBLAS would take longer to launch its two GEMMs than to run them. Each program computes one tile of one
gradient, accumulating in float32 in a fixed order. `linear.fused_backward_is_profitable` keeps every offset
within 32 bits.
"""

from collections.abc import Sequence
from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from fusewright.runtime.allocation import allocator
from fusewright.runtime.language import Constants, Pointer, Scalar, block_indices, dot
from fusewright.runtime.launch import Launch
from fusewright.runtime.layout import cdiv, matrix_shape
from fusewright.runtime.op import Function
from fusewright.runtime.target import Target, target_of

BIAS_BLOCK = 256


class Tile(NamedTuple):
    block_m: int
    block_n: int
    block_k: int

    def num_programs(self, M: int, N: int) -> int:
        return cdiv(M, self.block_m) * cdiv(N, self.block_n)


def config(rows: int, weight_numel: int, target: Target) -> tuple[Tile, Tile, int]:
    """The tiles for `grad_x` and `grad_w`, and `num_stages`. Measured on an H100."""
    if rows <= 32:
        return Tile(16, 32, 256), Tile(64, 128, 16), 3
    if not target.has_large_smem:
        return Tile(64, 64, 64), Tile(64, 64, 64), 3
    if rows <= 512:
        return Tile(64, 32, 128), Tile(64, 128, 64), 4
    if weight_numel < 2**20:
        return Tile(64, 64, 64), Tile(64, 64, 64), 4
    return Tile(128, 128, 64), Tile(128, 128, 64), 3


@triton.jit(do_not_specialize=["rows", "w_programs", "x_programs"])
def linear_gradients_kernel(
    grad: Pointer, bias_partials: Pointer, x: Pointer, w: Pointer,
    grad_x: Pointer, grad_w: Pointer, grad_bias: Pointer,
    rows: Scalar, w_programs: Scalar, x_programs: Scalar,
    IN_FEATURES: tl.constexpr, OUT_FEATURES: tl.constexpr, X_TILE: Constants, W_TILE: Constants,
    ROWS_PER_PARTIAL: tl.constexpr, BIAS_BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """The grid covers `grad_x`, then `grad_w`, then `grad_bias`. One that is not needed has no programs."""
    pid = tl.program_id(0)
    if pid < x_programs:
        _gemm_tile(grad, OUT_FEATURES, 1, w, grad_x, pid, rows, OUT_FEATURES, IN_FEATURES, X_TILE)
    elif pid < x_programs + w_programs:
        _gemm_tile(
            grad, 1, OUT_FEATURES, x, grad_w, pid - x_programs, OUT_FEATURES, rows, IN_FEATURES, W_TILE
        )
    else:
        n = block_indices(pid - x_programs - w_programs, BIAS_BLOCK)
        acc = tl.zeros((BIAS_BLOCK,), tl.float32)
        for i in range(tl.cdiv(rows, ROWS_PER_PARTIAL)):
            acc += tl.load(bias_partials + i * OUT_FEATURES + n, mask=n < OUT_FEATURES, other=0.0)
        tl.store(grad_bias + n, acc, mask=n < OUT_FEATURES)


@triton.jit
def _gemm_tile(
    a: Pointer, STRIDE_AM: tl.constexpr, STRIDE_AK: tl.constexpr, b: Pointer, out: Pointer, pid: Scalar,
    M: Scalar, K: Scalar, N: tl.constexpr, TILE: Constants,
) -> None:  # fmt: skip
    """One tile of `out[M, N] = a[M, K] @ b[K, N]`. `b` and `out` are contiguous."""
    num_pid_n = tl.cdiv(N, TILE.block_n)
    m = (pid // num_pid_n * TILE.block_m + tl.arange(0, TILE.block_m))[:, None]
    n = (pid % num_pid_n * TILE.block_n + tl.arange(0, TILE.block_n))[None, :]
    acc = tl.zeros((TILE.block_m, TILE.block_n), tl.float32)
    for start in range(0, K, TILE.block_k):
        k = start + tl.arange(0, TILE.block_k)
        a_tile = tl.load(
            a + m * STRIDE_AM + k[None, :] * STRIDE_AK, mask=(m < M) & (k[None, :] < K), other=0.0
        )
        b_tile = tl.load(b + k[:, None] * N + n, mask=(k[:, None] < K) & (n < N), other=0.0)
        acc = dot(a_tile, b_tile, acc)
    tl.store(out + m * N + n, acc, mask=(m < M) & (n < N))


def make_backward(x: Tensor, weight: Tensor, needs: Sequence[bool], rows_per_partial: int) -> Function:
    """A function from `(grad, bias_partials, x, weight)` to the gradients of x, the weight and the bias.

    Each row of `bias_partials` is the sum of `rows_per_partial` rows of `grad`, and both are contiguous. A
    gradient that `needs` does not ask for is empty.
    """
    (rows, in_features), out_features, device = matrix_shape(x), len(weight), x.device
    x_tile, w_tile, num_stages = config(rows, weight.numel(), target_of(device))
    needs_grad_x, needs_grad_weight, needs_grad_bias = needs
    x_programs = x_tile.num_programs(rows, in_features) if needs_grad_x else 0
    w_programs = w_tile.num_programs(out_features, in_features) if needs_grad_weight else 0
    bias_programs = cdiv(out_features, BIAS_BLOCK) if needs_grad_bias else 0
    launch = Launch(
        linear_gradients_kernel,
        (x_programs + w_programs + bias_programs,),
        device,
        rows=rows,
        x_programs=x_programs,
        w_programs=w_programs,
        IN_FEATURES=in_features,
        OUT_FEATURES=out_features,
        X_TILE=x_tile,
        W_TILE=w_tile,
        ROWS_PER_PARTIAL=rows_per_partial,
        BIAS_BLOCK=BIAS_BLOCK,
        num_stages=num_stages,
    )
    new_grad_x, new_grad_weight, new_grad_bias = (
        allocator(shape if need else (0,), x.dtype, device)
        for shape, need in zip((x.shape, weight.shape, (out_features,)), needs, strict=True)
    )

    def backward(grad: Tensor, bias_partials: Tensor, x: Tensor, weight: Tensor) -> tuple[Tensor, ...]:
        grads = new_grad_x(), new_grad_weight(), new_grad_bias()
        launch(grad, bias_partials, x.contiguous(), weight.contiguous(), *grads)
        return grads

    return backward


def plan(grad: Tensor, x: Tensor, weight: Tensor, *needs: bool) -> Function:
    """For few rows: `grad` itself serves as the bias's partial sums."""
    backward = make_backward(x, weight, needs, rows_per_partial=1)
    return lambda grad, x, weight, *needs: backward(grad := grad.contiguous(), grad, x, weight)
