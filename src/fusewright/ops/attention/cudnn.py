"""The cases that `auto` dispatches to cuDNN, where it measured faster.

`forward` and `backward` replace the Triton kernels inside the op and use the same `lse` layout, so either
backward pass can follow either forward pass.
"""

from collections import defaultdict
from typing import Any

import torch
from torch import Tensor

from fusewright.ops.attention.layout import Operand
from fusewright.ops.attention.reference import Options
from fusewright.runtime import compat
from fusewright.runtime.op import Function
from fusewright.runtime.target import target_of

# batch × num_heads × seqlen_q × seqlen_k × head_dim. Below it, cuDNN's call overhead outweighs its gain.
MIN_WORK = 2**31
# Per layer configuration. cuDNN builds a plan for each shape, which takes as long as hundreds of calls.
MAX_SHAPES = 4

_seen_shapes: dict[tuple[Any, ...], set[tuple[Any, ...]]] = defaultdict(set)
_forward: Any
_backward: Any
_forward, _backward = compat.CUDNN_ATTENTION or (None, None)


def dispatcher(
    run_triton: Function,
    run_cudnn: Function,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Any,
    cu_seqlens: Any,
    options: Options,
) -> Function:
    """A function that calls `run_cudnn` when cuDNN should run, and otherwise `run_triton`."""
    if not is_eligible(q, k, v, mask, cu_seqlens, options):
        return run_triton
    layer_key = (q.device, q.dtype, q.shape[1], k.shape[1], q.shape[3], options.causal)
    shape_key = (q.shape, k.shape, q.stride(), k.stride(), v.stride())
    is_supported: bool | None = None
    qkv_start = 0 if run_cudnn is forward else 4  # among the arguments

    def run(*args: Any) -> Any:
        nonlocal is_supported
        if not is_enabled():
            return run_triton(*args)
        if is_supported is None:  # asked only now, because PyTorch says no while a flag is off
            query, key, value = args[qkv_start : qkv_start + 3]
            params = torch.backends.cuda.SDPAParams(query, key, value, None, 0.0, options.causal, True)
            is_supported = torch.backends.cuda.can_use_cudnn_attention(params)
        if not is_supported:
            return run_triton(*args)
        for arg in args:
            if isinstance(arg, Tensor) and arg.data_ptr() % 16:
                return run_triton(*args)
        if len(shapes := _seen_shapes[layer_key]) < MAX_SHAPES:
            shapes.add(shape_key)
        return (run_cudnn if shape_key in shapes else run_triton)(*args)

    return run


def is_enabled() -> bool:
    """According to PyTorch's global flags, which may change between calls."""
    deterministic = torch.are_deterministic_algorithms_enabled() or torch.backends.cudnn.deterministic
    return not deterministic and torch.backends.cuda.cudnn_sdp_enabled() and torch.backends.cudnn.enabled


def is_eligible(q: Tensor, k: Tensor, v: Tensor, mask: Any, cu_seqlens: Any, options: Options) -> bool:
    seqlen_q, seqlen_k = q.shape[2], k.shape[2]
    no_window = options.window is None or options.window >= max(seqlen_q, seqlen_k)
    return (
        options.is_auto
        and compat.CUDNN_ATTENTION is not None
        and mask is None
        and cu_seqlens is None
        and q.is_cuda
        and target_of(q.device).name == "sm_90"
        and no_window
        and options.softcap is None
        and options.dropout_p == 0
        and options.scale > 0
        and (seqlen_q == seqlen_k or not options.causal)  # its causal mask is top-left aligned
        and q.numel() * seqlen_k >= MIN_WORK
        and q.shape[3] <= 128
        and not any(Operand(x).needs_copy for x in (q, k, v))
    )


def forward(
    q: Tensor, k: Tensor, v: Tensor, mask: None, cu_seqlens: None, seed: None, causal: bool,
    window: int | None, scale: float, *_: Any,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    out, lse = _forward(q, k, v, None, True, 0.0, causal, False, scale=scale)[:2]
    # The op's `lse` has two terms, so append one of zeros.
    return out, torch.constant_pad_nd(lse.view(1, *lse.shape[:3]), (0, 0, 0, 0, 0, 0, 0, 1))


def backward(
    dout: Tensor, out: Tensor, lse: Tensor, needs_dmask: bool, q: Tensor, k: Tensor, v: Tensor, mask: None,
    cu_seqlens: None, seed: None, causal: bool, window: int | None, scale: float, *_: Any,
) -> tuple[Tensor, ...]:  # fmt: skip
    if dout.stride() != out.stride():  # cuDNN's cached plan assumes the layout that it saw first
        dout = torch.empty_like(out).copy_(dout)
    philox_seed = philox_offset = q.new_empty((), dtype=torch.int64)  # unused without dropout
    saved = (q, k, v, out, lse.sum(0).unsqueeze(-1), philox_seed, philox_offset)
    dq, dk, dv = _backward(dout, *saved, None, None, None, q.shape[2], k.shape[2], 0.0, causal, scale=scale)
    return dq, dk, dv, q.new_empty(0)
