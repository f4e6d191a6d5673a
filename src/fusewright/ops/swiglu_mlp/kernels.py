"""out = (silu(gate) * up) @ w_down.T, where gate = x @ w_gate.T and up = x @ w_up.T

cuBLAS around the SwiGLU kernels. Of the hidden layer's size it saves two tensors, where PyTorch saves
four: the backward pass works the activation out again. Where it pays, that pass also does the first of its
products itself. Fusing the forward's gained an H100 nothing in a whole step, which its power limit bounds.
"""

from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fusewright.ops.common.linear import as_matrix
from fusewright.ops.swiglu import kernels as swiglu
from fusewright.ops.swiglu_mlp import backward
from fusewright.ops.swiglu_mlp.reference import gradients_by
from fusewright.runtime.layout import without_autocast
from fusewright.runtime.op import Function
from fusewright.runtime.target import target_of


def plan(x: Tensor, w_gate: Tensor, *_: Tensor) -> Function:
    example = x.new_empty(*x.shape[:-1], len(w_gate))
    activate = swiglu.plan(example, example)

    @without_autocast
    def run(x: Tensor, w_gate: Tensor, w_up: Tensor, w_down: Tensor) -> tuple[Tensor, ...]:
        gate, up = F.linear(x, w_gate).contiguous(), F.linear(x, w_up).contiguous()
        return F.linear(activate(gate, up), w_down), gate, up

    return run


def plan_backward(*args: Any) -> Function:
    w_down, gate, up, for_down = args[4], as_matrix(args[5]), as_matrix(args[6]), args[-1]
    launch = swiglu.launcher(swiglu.swiglu_backward_kernel, gate, up)

    def after_cublas(grad: Tensor, w_down: Tensor, gate: Tensor, up: Tensor) -> tuple[Tensor, ...]:
        hidden = grad @ w_down
        found = torch.empty_like(hidden), torch.empty_like(hidden)
        launch(hidden, gate, up, *found, hidden if for_down else None)
        return *found, hidden

    if tile := backward.config(len(gate), len(w_down), gate.shape[1], gate.itemsize, target_of(gate.device)):
        return partial(gradients_by, backward.plan(gate, w_down, for_down, tile, after_cublas))
    return partial(gradients_by, after_cublas)
