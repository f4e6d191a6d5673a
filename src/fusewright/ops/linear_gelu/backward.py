"""The gradients of activation(x @ w.T + bias).

The kernel multiplies by the activation's derivative, and in the same pass writes partial sums for the bias
gradient. A small layer finishes in one more launch. For any other, PyTorch runs the two GEMMs that follow.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from fusewright.ops.common.activations import Activation, activate_with_grad
from fusewright.ops.common.linear_backward import make_backward
from fusewright.ops.linear_gelu.reference import ROWS_PER_PARTIAL
from fusewright.runtime.allocation import allocator
from fusewright.runtime.language import Constants, Pointer, Scalar, block_indices
from fusewright.runtime.launch import Launch
from fusewright.runtime.layout import cdiv, matrix_shape
from fusewright.runtime.op import Function
from fusewright.runtime.target import target_of


@triton.jit(do_not_specialize=["M"])
def activation_backward_kernel(
    grad: Pointer, preact: Pointer, grad_preact: Pointer, bias_partials: Pointer, M: Scalar, N: tl.constexpr,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, ACTIVATION: Constants,
) -> None:  # fmt: skip
    num_pid_n = tl.cdiv(N, BLOCK_N)
    pid_m = (tl.program_id(0) // num_pid_n).to(tl.int64)
    m, n = block_indices(pid_m, BLOCK_M), block_indices(tl.program_id(0) % num_pid_n, BLOCK_N)
    offsets, mask = m[:, None] * N + n[None, :], (m < M)[:, None] & (n < N)[None, :]
    grad_out = tl.load(grad + offsets, mask=mask, other=0.0)
    z = tl.load(preact + offsets, mask=mask, other=0.0)
    _, derivative = activate_with_grad(z.to(tl.float32), ACTIVATION)
    grad_z = grad_out * derivative
    tl.store(grad_preact + offsets, grad_z, mask=mask)
    tl.store(bias_partials + pid_m * N + n, tl.sum(grad_z, 0), mask=n < N)


def plan_activation(grad: Tensor, preact: Tensor, activation: str) -> Function:
    (M, N), device, block_n = matrix_shape(grad), grad.device, 64
    num_partials = cdiv(M, ROWS_PER_PARTIAL)
    launch = Launch(
        activation_backward_kernel,
        (num_partials * cdiv(N, block_n),),
        device,
        M=M,
        N=N,
        BLOCK_M=ROWS_PER_PARTIAL,
        BLOCK_N=block_n,
        ACTIVATION=Activation.of(activation, grad.dtype, target_of(device)),
        num_warps=8,
    )
    new_grad_preact = allocator(grad.shape, grad.dtype, device)
    new_bias_partials = allocator((num_partials, N), torch.float32, device)

    def run(grad: Tensor, preact: Tensor, activation: str) -> tuple[Tensor, Tensor]:
        grad_preact, bias_partials = new_grad_preact(), new_bias_partials()
        launch(grad.contiguous(), preact.contiguous(), grad_preact, bias_partials)
        return grad_preact, bias_partials

    return run


def plan_fused(
    grad: Tensor, preact: Tensor, x: Tensor, weight: Tensor, activation: str, *needs: bool
) -> Function:
    activation_backward = plan_activation(grad, preact, activation)
    linear_backward = make_backward(x, weight, needs, ROWS_PER_PARTIAL)

    def run(
        grad: Tensor, preact: Tensor, x: Tensor, weight: Tensor, activation: str, *needs: bool
    ) -> tuple[Tensor, ...]:
        grad_preact, bias_partials = activation_backward(grad, preact, activation)
        return linear_backward(grad_preact, bias_partials, x, weight)

    return run
