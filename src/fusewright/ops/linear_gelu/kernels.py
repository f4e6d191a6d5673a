"""out = activation(x @ w.T + bias)

The GEMM's result is never read back: inference writes one tensor where PyTorch writes two and reads one.
Training also stores the pre-activation. With that second store, cuBLAS followed by a separate activation
kernel is faster, so `auto` trains that way unless M is small. Float32 until the stores.
"""

import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor

from fusewright.ops.common import projection
from fusewright.ops.common.activations import Activation, activate
from fusewright.ops.common.linear import fused_epilogue_is_profitable
from fusewright.ops.common.projection import matmul, prepare_weight, tile_position
from fusewright.runtime.allocation import allocator
from fusewright.runtime.backend import requested_backend
from fusewright.runtime.language import Constants, Pointer, Scalar, Strides, block_indices
from fusewright.runtime.launch import Launch, strides_of
from fusewright.runtime.layout import RowView, cdiv, matrix_shape
from fusewright.runtime.op import Function
from fusewright.runtime.target import target_of


@triton.jit(do_not_specialize=["M"])
def linear_gelu_kernel(
    x: Pointer, w: Pointer, bias: Pointer, out: Pointer, preact: Pointer, M: Scalar, N: Scalar,
    x_strides: Strides, w_strides: Strides, K: tl.constexpr, TILE: Constants, ACTIVATION: Constants,
) -> None:  # fmt: skip
    pid_m, pid_n = tile_position(M, tl.cdiv(N, TILE.block_n), TILE)
    m, n = block_indices(pid_m, TILE.block_m), block_indices(pid_n, TILE.block_n)
    weight = prepare_weight(w, w_strides, bias, n, N, K, TILE)
    z = matmul(x, x_strides, m, M, (), None, (weight,), K, TILE)[0]
    offsets, mask = m[:, None] * N + n[None, :], (m < M)[:, None] & (n < N)[None, :]
    if preact is not None:
        tl.store(preact + offsets, z, mask=mask)
    tl.store(out + offsets, activate(z, ACTIVATION), mask=mask)


@triton.jit(do_not_specialize=["M"])
def activation_kernel(
    preact: Pointer, out: Pointer, M: Scalar, N: tl.constexpr, BLOCK: tl.constexpr, ACTIVATION: Constants
) -> None:
    i = block_indices(tl.program_id(0), BLOCK)
    mask = i < M.to(tl.int64) * N
    tl.store(out + i, activate(tl.load(preact + i, mask=mask).to(tl.float32), ACTIVATION), mask=mask)


def plan(x: Tensor, weight: Tensor, bias: Tensor | None, activation: str, save_preact: bool) -> Function:
    rows, (M, K), N, target = RowView(x), matrix_shape(x), len(weight), target_of(x.device)
    if (
        save_preact
        and requested_backend() == "auto"
        and not (M <= 512 and fused_epilogue_is_profitable(x, weight))
    ):
        return plan_after_cublas(x, weight, activation)
    tile = projection.config(M, N, K, x.dtype, target)
    launch = Launch(
        linear_gelu_kernel,
        (tile.num_programs(M, N),),
        x.device,
        M=M,
        N=N,
        x_strides=strides_of(x),
        w_strides=strides_of(weight),
        K=K,
        ACTIVATION=Activation.of(activation, x.dtype, target),
        **tile.options(),
    )
    new_out = allocator((*rows.leading, N), x.dtype, x.device)
    new_preact = new_out if save_preact else allocator((0,), x.dtype, x.device)

    def run(x: Tensor, weight: Tensor, bias: Tensor | None, *options: object) -> tuple[Tensor, Tensor]:
        out, preact = new_out(), new_preact()
        launch(
            rows(x), weight, None if bias is None else bias.contiguous(), out, preact if save_preact else None
        )
        return out, preact

    return run


def plan_after_cublas(x: Tensor, weight: Tensor, activation: str) -> Function:
    """A cuBLAS GEMM, followed by our activation kernel."""
    M, N, block = matrix_shape(x)[0], len(weight), 2048
    launch = Launch(
        activation_kernel,
        (cdiv(M * N, block),),
        x.device,
        M=M,
        N=N,
        BLOCK=block,
        ACTIVATION=Activation.of(activation, x.dtype, target_of(x.device)),
    )
    new_out = allocator((*x.shape[:-1], N), x.dtype, x.device)

    def run(x: Tensor, weight: Tensor, bias: Tensor | None, *options: object) -> tuple[Tensor, Tensor]:
        out, preact = new_out(), F.linear(x, weight, bias).contiguous()
        launch(preact, out)
        return out, preact

    return run
