"""The cases that `auto` hands to cuDNN, because it measured faster there.

`forward` and `backward` stand in for the kernels inside the op and keep the same record, so either backward
pass can follow either forward pass.
"""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fusewright.ops.attention.layout import Operand
from fusewright.ops.attention.reference import Options
from fusewright.runtime import compat
from fusewright.runtime.op import Function
from fusewright.runtime.target import target_of

LEAST_WORK = 2**31  # batch × heads × queries × keys × channels; below it, the call costs more than it saves
MOST_SIZES = 4  # per kind of layer. cuDNN plans anew for each, which takes as long as hundreds of calls.

_sizes: dict[tuple[Any, ...], set[tuple[Any, ...]]] = defaultdict(set)
_forward: Any
_backward: Any
_forward, _backward = compat.CUDNN_ATTENTION or (None, None)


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
    if not suits(q, k, v, mask, cu_seqlens, options):
        return ours
    kind = (q.device, q.dtype, q.shape[1], k.shape[1], q.shape[3], options.causal)
    size = (q.shape, k.shape, q.stride(), k.stride(), v.stride())

    def run(*args: Any) -> Any:
        if not is_allowed():
            return ours(*args)
        for arg in args:
            if isinstance(arg, Tensor) and arg.data_ptr() % 16:
                return ours(*args)
        if len(sizes := _sizes[kind]) < MOST_SIZES:
            sizes.add(size)
        return (theirs if size in sizes else ours)(*args)

    return run


def is_allowed() -> bool:
    """By PyTorch's switches, which may change from one call to the next."""
    deterministic = torch.are_deterministic_algorithms_enabled() or torch.backends.cudnn.deterministic
    return not deterministic and torch.backends.cuda.cudnn_sdp_enabled() and torch.backends.cudnn.enabled


def suits(q: Tensor, k: Tensor, v: Tensor, mask: Any, cu_seqlens: Any, options: Options) -> bool:
    queries, keys = q.shape[2], k.shape[2]
    unbounded = options.window is None or options.window >= max(queries, keys)
    return (
        options.is_auto
        and compat.CUDNN_ATTENTION is not None
        and mask is None
        and cu_seqlens is None
        and q.is_cuda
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


def attend(q: Tensor, k: Tensor, v: Tensor, options: Options) -> tuple[Tensor, ...]:
    """The output, and what else cuDNN's backward pass takes: log Σ exp(scores), and dropout's two seeds."""
    out, log_sum, *_, seed, offset, _ = _forward(
        q, k, v, None, True, 0.0, options.causal, False, scale=options.scale
    )
    return out, log_sum, seed, offset


def gradients(grad: Tensor, saved: Sequence[Tensor], options: Options) -> tuple[Tensor, ...]:
    """`saved` is `q`, `k`, `v` and the results of `attend`. `grad` must have the output's strides."""
    queries, keys = saved[0].shape[2], saved[1].shape[2]
    return _backward(grad, *saved, None, None, None, queries, keys, 0.0, options.causal, scale=options.scale)


def as_record(log_sum: Tensor) -> Tensor:
    return torch.constant_pad_nd(log_sum.view(1, *log_sum.shape[:3]), (0, 0, 0, 0, 0, 0, 0, 1))


def forward(q: Tensor, k: Tensor, v: Tensor, *rest: Any) -> tuple[Tensor, Tensor]:
    out, log_sum, *_ = attend(q, k, v, Options(*rest[3:]))
    return out, as_record(log_sum)


def backward(
    grad: Tensor, out: Tensor, record: Tensor, _: bool, q: Tensor, k: Tensor, v: Tensor, *rest: Any
) -> tuple[Tensor, ...]:
    if grad.stride() != out.stride():  # its plan is for the layout that it saw first
        grad = torch.empty_like(out).copy_(grad)
    unused = q.new_empty((), dtype=torch.int64)
    saved = (q, k, v, out, record.sum(0).unsqueeze(-1), unused, unused)
    return *gradients(grad, saved, Options(*rest[3:])), q.new_empty(0)
