from typing import Any

import torch
from torch import Tensor

from fusewright.ops.attention.reference import Options, is_valid_cu_seqlens
from fusewright.runtime.checks import FLOAT_DTYPES, Checks

MAX_HEAD_DIM = 256
MAX_SEQLEN = 2**28  # so that positions, and sums of four of them, fit in int32

_checks = Checks("attention")


def check(q: Tensor, k: Tensor, v: Tensor, mask: Any, cu_seqlens: Any, seed: Any, *options: Any) -> None:
    _checks.float_tensor("q", q)
    _checks.shape("q", q.shape, ("batch", "heads", "queries", "channels"))
    batch, num_heads, seqlen_q, head_dim = q.shape
    _checks.matching("k", k, q, (batch, "heads", "keys", head_dim))
    _checks.matching("v", v, q, tuple(k.shape))
    num_kv_heads, seqlen_k = k.shape[1:3]
    if num_kv_heads == 0 or num_heads % num_kv_heads:
        _checks.fail("k", f"have a number of heads that divides q's {num_heads}", num_kv_heads)
    if not 1 <= head_dim <= MAX_HEAD_DIM:
        _checks.fail("q", f"have from 1 to {MAX_HEAD_DIM} channels a head", head_dim)
    for name, seqlen in (("q", seqlen_q), ("k", seqlen_k)):
        if seqlen > MAX_SEQLEN:
            _checks.fail(name, f"have at most {MAX_SEQLEN} tokens", seqlen)
    check_options(Options(*options))
    if mask is not None:
        dtypes = (torch.bool, *FLOAT_DTYPES[:3], q.dtype)
        _check_dtype_and_device("mask", mask, q, dtypes, "be boolean or floating-point")
        full = (batch, num_heads, seqlen_q, seqlen_k)
        if mask.ndim != 4 or any(
            got != 1 and got != want for got, want in zip(mask.shape, full, strict=True)
        ):
            _checks.fail("mask", f"broadcast to {list(full)}", list(mask.shape))
    if cu_seqlens is not None:
        _check_dtype_and_device("cu_seqlens", cu_seqlens, q, (torch.int32, torch.int64), "be int32 or int64")
        if cu_seqlens.ndim != 1 or cu_seqlens.shape[0] < 1:
            _checks.fail("cu_seqlens", "have shape [documents + 1]", list(cu_seqlens.shape))
        if batch != 1 or seqlen_q != seqlen_k:
            got = f"a batch of {batch}, {seqlen_q} queries and {seqlen_k} keys"
            _checks.fail("cu_seqlens", "go with a batch of 1, and as many queries as keys", got)


def check_options(options: Options) -> None:
    if not isinstance(options.causal, bool):
        _checks.fail("causal", "be True or False", repr(options.causal), TypeError)
    if options.window is not None:
        _checks.integer("window", options.window, 1)
    _checks.number("scale", options.scale, -1e30, 1e30)
    if options.softcap is not None:
        _checks.number("softcap", options.softcap, 1e-30, 1e30)
    _checks.number("dropout_p", options.dropout_p, 0, 1)


def check_cu_seqlens(cu_seqlens: Tensor, total_tokens: int) -> None:
    """For CPU tensors only, because it reads values."""
    if not is_valid_cu_seqlens(cu_seqlens, total_tokens):
        shown = f"{cu_seqlens[:12].tolist()}{' and more' * (len(cu_seqlens) > 12)}"
        _checks.fail("cu_seqlens", f"go from 0 to {total_tokens} and never fall", shown)


def _check_dtype_and_device(
    name: str, value: Any, q: Tensor, dtypes: tuple[torch.dtype, ...], expected: str
) -> None:
    _checks.dense(name, value)
    if value.dtype not in dtypes:
        _checks.fail(
            name, f"{expected}{', no wider than q' * (value.dtype == torch.float64)}", value.dtype, TypeError
        )
    _checks.on_device(name, value, q)
