"""cuDNN's attention, joined to autograd with nothing in between.

On a thread that has just woken, each small PyTorch call can take 0.1 ms. Making our record from cuDNN's and
back takes several, and the GPU would wait for them. So an ordinary training call saves cuDNN's results as
they are, and makes the record only if its backward pass turns out to need the op's own.
"""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from fusewright.ops.attention import cudnn, kernels
from fusewright.ops.attention.reference import Options
from fusewright.runtime.backend import call_with_backend
from fusewright.runtime.gradients import BackwardPlan, apply_fused, unwrapped_apply
from fusewright.runtime.op import Function, Op, is_transformed


def plan(op: Op, *args: Any) -> Function | None:
    """The op for arguments like these, which need gradients, or None if they never go to cuDNN."""
    (q, k, v, mask, cu_seqlens), options = args[:5], Options(*args[6:])
    if not cudnn.suits(q, k, v, mask, cu_seqlens, options):
        return None
    route = BackwardPlan(op, args, "triton")
    usual = partial(apply_fused, (kernels.plan(*args), route))

    def direct(q: Tensor, k: Tensor, v: Tensor, *_: Any) -> tuple[Tensor]:
        return (_apply(q, k, v, options, route),)

    return cudnn.or_else(usual, direct, q, k, v, mask, cu_seqlens, options)


class _Direct(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, q: Tensor, k: Tensor, v: Tensor, options: Options, route: BackwardPlan) -> Tensor:
        results = cudnn.attend(q, k, v, options)
        ctx.options, ctx.route = options, route
        ctx.to_save, ctx.materialize_grads = (q, k, v, *results), False
        return results[0]

    @staticmethod
    def backward(ctx: Any, grad: Any) -> Any:
        saved = ctx.saved_tensors
        if _is_ordinary(grad, saved[3]) and cudnn.is_allowed():
            return *cudnn.gradients(grad, saved, ctx.options), None, None
        route, saved = ctx.route, (*saved[:4], cudnn.as_record(saved[4]))
        return call_with_backend(route.backend, route.backward, saved, route.needs, (grad,))[:5]


_apply = unwrapped_apply(_Direct)


def _is_ordinary(grad: Any, out: Tensor) -> bool:
    """Whether it is a plain tensor that lies as the output does, and only first derivatives are wanted."""
    if type(grad) is not Tensor or torch.is_grad_enabled() or is_transformed():
        return False
    return grad.stride() == out.stride() and not grad.data_ptr() % 16
