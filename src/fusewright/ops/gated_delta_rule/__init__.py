"""The gated delta rule: the linear attention of Gated DeltaNet, Qwen3.5 and their kin."""

from typing import Any

import torch
from torch import Tensor

from fusewright.ops.gated_delta_rule import reference
from fusewright.runtime import gradients
from fusewright.runtime.autocast import autocast_like_linear
from fusewright.runtime.checks import Checks
from fusewright.runtime.op import Op

MAX_HEAD_DIM = 128


def gated_delta_rule(
    q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, initial_state: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """Return `(out, final_state)` of the gated delta rule, the linear attention of Gated DeltaNet.

    With q and k scaled to unit length, each token computes:

        S = exp(g) · S;  S += beta · k (v − kᵀS)ᵀ;  out = qᵀS / √k_dim

    `q` and `k` are `[batch, tokens, k_heads, k_dim]`, and `v` is `[batch, tokens, v_heads, v_dim]`. Value
    head h reads key head h // (v_heads / k_heads). `g`, at most 0, and `beta`, from 0 to 2, are
    `[batch, tokens, v_heads]`. The states are float32 `[batch, v_heads, k_dim, v_dim]`.
    """
    return _op(*autocast_like_linear(q, k, v), g, beta, initial_state)


def _check(q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, initial_state: Tensor | None) -> None:
    check = Checks("gated_delta_rule")
    check.matching("q", q, q, ("batch", "tokens", "k_heads", "k_dim"))
    batch, tokens, k_heads, k_dim = q.shape
    check.matching("k", k, q, tuple(q.shape))
    check.matching("v", v, q, (batch, tokens, "v_heads", "v_dim"))
    v_heads, v_dim = v.shape[2:]
    check.integer("the head size of q", k_dim, 1, MAX_HEAD_DIM)
    check.integer("the head size of v", v_dim, 1, MAX_HEAD_DIM)
    check.integer("the number of heads of q", k_heads, 1)
    if v_heads < k_heads or v_heads % k_heads:
        check.fail("v", f"have a multiple of the {k_heads} heads of q", v_heads)
    check.matching("g", g, q, (batch, tokens, v_heads), or_float32=True)
    check.matching("beta", beta, q, (batch, tokens, v_heads), or_float32=True)
    if initial_state is not None:
        check.matching("initial_state", initial_state, q, (batch, v_heads, k_dim, v_dim), or_float32=True)


def _empty_outputs(q: Tensor, k: Tensor, v: Tensor, *others: Any) -> tuple[Tensor, Tensor]:
    (batch, _, v_heads, v_dim), dtype = v.shape, torch.promote_types(v.dtype, torch.float32)
    return v.new_empty(v.shape), v.new_empty(batch, v_heads, k.shape[3], v_dim, dtype=dtype)


_op = Op(
    "gated_delta_rule(Tensor q, Tensor k, Tensor v, Tensor g, Tensor beta, Tensor? initial_state)"
    " -> (Tensor, Tensor)",
    check=_check,
    reference=reference.gated_delta_rule,
    meta_impl=_empty_outputs,
    backward=gradients.through_reference,
    is_profitable=lambda *args: not gradients.requires_grad(*args),
    decomposition=reference.gated_delta_rule,
)
