"""out = (silu(gate) * up) @ w_down.T, where gate = x @ w_gate.T and up = x @ w_up.T

cuBLAS GEMMs around the SwiGLU kernels. It saves two `[tokens, intermediate_size]` tensors for backward, where
PyTorch saves four, because the activation is recomputed. Where it is faster, the backward pass also fuses its
first GEMM. Fusing the forward GEMMs gained nothing over a whole step on an H100, which is power-limited.
"""

from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fusewright.ops.common.linear import as_matrix
from fusewright.ops.swiglu import kernels as swiglu
from fusewright.ops.swiglu_mlp import backward
from fusewright.ops.swiglu_mlp.reference import gradients_with
from fusewright.runtime.layout import without_autocast
from fusewright.runtime.op import Function
from fusewright.runtime.target import target_of


def plan(x: Tensor, w_gate: Tensor, w_up: Tensor, w_down: Tensor, activation: str) -> Function:
    example = x.new_empty(*x.shape[:-1], len(w_gate))
    activate = swiglu.plan(example, example, activation)

    @without_autocast
    def run(x: Tensor, w_gate: Tensor, w_up: Tensor, w_down: Tensor, *_: str) -> tuple[Tensor, ...]:
        gate, up = F.linear(x, w_gate).contiguous(), F.linear(x, w_up).contiguous()
        return F.linear(activate(gate, up), w_down), gate, up

    return run


def plan_backward(
    grad: Tensor, x: Tensor, w_gate: Tensor, w_up: Tensor, w_down: Tensor, gate: Tensor, up: Tensor,
    needs_grad_x: bool, needs_grad_w_gate: bool, needs_grad_w_up: bool, needs_grad_w_down: bool,
    activation: str,
) -> Function:  # fmt: skip
    run = plan_activation_backward(
        grad, w_down, as_matrix(gate), as_matrix(up), needs_grad_w_down, activation
    )
    return partial(gradients_with, run)


def plan_activation_backward(
    grad: Tensor, w_down: Tensor | None, gate: Tensor, up: Tensor, needs_activation: bool, activation: str
) -> Function:
    launch = swiglu.launcher(swiglu.swiglu_backward_kernel, gate, up, activation)

    def unfused(grad: Tensor, w_down: Tensor | None, gate: Tensor, up: Tensor, *_: Any) -> tuple[Tensor, ...]:
        if w_down is None:
            grad, out = grad.contiguous(), torch.empty_like(gate)
        else:
            grad = out = grad @ w_down  # the kernel overwrites the activation's gradient with the activation
        grad_gate, grad_up = torch.empty_like(out), torch.empty_like(out)
        launch(grad, gate, up, grad_gate, grad_up, out if needs_activation else None)
        return grad_gate, grad_up, out

    if w_down is None:
        return unfused
    (M, N), K = gate.shape, len(w_down)
    tile = backward.config(M, N, K, gate.itemsize, target_of(gate.device))
    return backward.plan(gate, w_down, needs_activation, activation, tile, unfused) if tile else unfused
