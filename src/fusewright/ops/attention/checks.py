from typing import Any

import torch
from torch import Tensor

from fusewright.ops.attention.reference import Options, are_sound
from fusewright.runtime.checks import FLOAT_DTYPES, Checks

MAX_CHANNELS = 256
MAX_TOKENS = 2**28  # positions, and sums of four of them, fit 32 bits

_checks = Checks("attention")


def check(q: Tensor, k: Tensor, v: Tensor, mask: Any, cu_seqlens: Any, _: Any, *rest: Any) -> None:
    _checks.float_tensor("q", q)
    _checks.shape("q", q.shape, ("batch", "heads", "queries", "channels"))
    batch, heads, queries, channels = q.shape
    _checks.matching("k", k, q, (batch, "heads", "keys", channels))
    _checks.matching("v", v, q, tuple(k.shape))
    if k.shape[1] == 0 or heads % k.shape[1]:
        _checks.fail("k", f"have a number of heads that divides q's {heads}", k.shape[1])
    if not 1 <= channels <= MAX_CHANNELS:
        _checks.fail("q", f"have from 1 to {MAX_CHANNELS} channels a head", channels)
    for name, x in (("q", q), ("k", k)):
        if x.shape[2] > MAX_TOKENS:
            _checks.fail(name, f"have at most {MAX_TOKENS} tokens", x.shape[2])
    check_options(Options(*rest))
    if mask is not None:
        _beside("mask", mask, q, (torch.bool, *FLOAT_DTYPES[:3], q.dtype), "be boolean or floating-point")
        full = (batch, heads, queries, k.shape[2])
        if mask.ndim != 4 or any(
            got != 1 and got != want for got, want in zip(mask.shape, full, strict=True)
        ):
            _checks.fail("mask", f"broadcast to {list(full)}", list(mask.shape))
    if cu_seqlens is not None:
        _beside("cu_seqlens", cu_seqlens, q, (torch.int32, torch.int64), "be int32 or int64")
        if cu_seqlens.ndim != 1 or cu_seqlens.shape[0] < 1:
            _checks.fail("cu_seqlens", "have shape [documents + 1]", list(cu_seqlens.shape))
        if batch != 1 or queries != k.shape[2]:
            got = f"a batch of {batch}, {queries} queries and {k.shape[2]} keys"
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


def check_borders(cu_seqlens: Tensor, tokens: int) -> None:
    """Reads values, so it is for the CPU alone."""
    if not are_sound(cu_seqlens, tokens):
        shown = f"{cu_seqlens[:12].tolist()}{' and more' * (len(cu_seqlens) > 12)}"
        _checks.fail("cu_seqlens", f"go from 0 to {tokens} and never fall", shown)


def _beside(name: str, value: Any, q: Tensor, dtypes: tuple[torch.dtype, ...], expected: str) -> None:
    _checks.dense(name, value)
    if value.dtype not in dtypes:
        _checks.fail(
            name, f"{expected}{', no wider than q' * (value.dtype == torch.float64)}", value.dtype, TypeError
        )
    _checks.on_device(name, value, q)
