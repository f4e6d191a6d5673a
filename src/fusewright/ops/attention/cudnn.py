"""The cases that `auto` hands to cuDNN, because it measured faster there.

It stands in for the kernels inside the op and keeps the same record, so either backward pass can follow
either forward pass.
"""

from collections import defaultdict
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from fusewright.ops.attention.layout import Operand
from fusewright.ops.attention.reference import Options
from fusewright.runtime.op import Function
from fusewright.runtime.target import target_of

LEAST_WORK = 2**31  # batch × heads × queries × keys × channels; below it, the call costs more than it saves
MOST_SIZES = 4  # per kind of layer. cuDNN plans anew for each, which takes as long as hundreds of calls.

_sizes: dict[tuple[Any, ...], set[tuple[Any, ...]]] = defaultdict(set)


def or_else(
    ours: Function,
    theirs: Function,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Any,
    cu_seqlens: Any,
    options: Options,
) -> Function:
    """A function that calls `theirs` when cuDNN should run, and else `ours`."""
    if not options.is_auto or mask is not None or cu_seqlens is not None:
        return ours
    if not _suits(q, k, v, options):
        return ours
    kind = (q.device, q.dtype, q.shape[1], k.shape[1], q.shape[3], options.causal)
    size = (q.shape, k.shape, q.stride(), k.stride(), v.stride())

    def run(*args: Any) -> Any:
        if torch._C._get_deterministic_algorithms() or torch._C._get_cudnn_deterministic():
            return ours(*args)
        if not (torch._C._get_cudnn_sdp_enabled() and torch._C._get_cudnn_enabled()):
            return ours(*args)
        if any(arg.data_ptr() % 16 for arg in args if isinstance(arg, Tensor)):
            return ours(*args)
        if len(_sizes[kind]) < MOST_SIZES:
            _sizes[kind].add(size)
        return (theirs if size in _sizes[kind] else ours)(*args)

    return run


def _suits(q: Tensor, k: Tensor, v: Tensor, options: Options) -> bool:
    queries, keys = q.shape[2], k.shape[2]
    unbounded = options.window is None or options.window >= max(queries, keys)
    return (
        q.is_cuda
        and target_of(q.device).name == "sm_90"
        and unbounded
        and options.softcap is None
        and options.dropout_p == 0
        and options.scale > 0
        and (queries == keys or not options.causal)  # it would line up the first query with the first key
        and q.numel() * keys >= LEAST_WORK
        and q.shape[3] <= 128
        and not any(Operand(x).copies for x in (q, k, v))
        and torch.backends.cuda.can_use_cudnn_attention(
            torch.backends.cuda.SDPAParams(q, k, v, None, 0.0, options.causal, True)
        )
    )


def forward(q: Tensor, k: Tensor, v: Tensor, *rest: Any) -> tuple[Tensor, Tensor]:
    options = Options(*rest[3:])
    out, log_sum, *_ = torch._scaled_dot_product_cudnn_attention(
        q, k, v, None, True, 0.0, options.causal, False, scale=options.scale
    )
    return out, torch.constant_pad_nd(log_sum.view(1, *q.shape[:3]), (0, 0, 0, 0, 0, 0, 0, 1))


def backward(
    grad: Tensor, out: Tensor, record: Tensor, _: bool, q: Tensor, k: Tensor, v: Tensor, *rest: Any
) -> tuple[Tensor, ...]:
    options, unused = Options(*rest[3:]), q.new_empty((), dtype=torch.int64)
    if grad.stride() != out.stride():  # its plan is for the layout that it saw first
        grad = torch.empty_like(out).copy_(grad)
    run: Callable[..., Any] = torch.ops.aten._scaled_dot_product_cudnn_attention_backward.default
    saved = (out, record.sum(0).unsqueeze(-1), unused, unused, None, None, None, q.shape[2], k.shape[2])
    return *run(grad, q, k, v, *saved, 0.0, options.causal, scale=options.scale), q.new_empty(0)
