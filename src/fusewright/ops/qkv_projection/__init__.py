"""The query, key and value projections of an attention layer, in one launch."""

from collections.abc import Sequence

from torch import Tensor

from fusewright.ops.common.linear import (
    as_matrix,
    fused_backward_is_profitable,
    is_skinny,
    layer_gradients,
    linear_gradients,
)
from fusewright.ops.qkv_projection import reference
from fusewright.runtime.autocast import autocast_like_linear, is_autocasting
from fusewright.runtime.checks import Checks
from fusewright.runtime.gradients import mask_grads
from fusewright.runtime.op import Op


def qkv_projection(
    x: Tensor,
    wq: Tensor,
    wk: Tensor,
    wv: Tensor,
    bq: Tensor | None = None,
    bk: Tensor | None = None,
    bv: Tensor | None = None,
) -> tuple[Tensor, Tensor, Tensor]:
    """Return `(x @ wq.T + bq, x @ wk.T + bk, x @ wv.T + bv)` for `x[..., hidden_size]`.

    Weights are `[out_features, hidden_size]`, and may differ in `out_features`. Any bias may be None.
    """
    if is_autocasting():
        x, wq, wk, wv, bq, bk, bv = autocast_like_linear(x, wq, wk, wv, bq, bk, bv)
    return _op(x, wq, wk, wv, bq, bk, bv)


def _check(x: Tensor, wq: Tensor, wk: Tensor, wv: Tensor, *biases: Tensor | None) -> None:
    check = Checks("qkv_projection")
    check.float_tensor("x", x)
    for letter, weight, bias in zip("qkv", (wq, wk, wv), biases, strict=True):
        check.matching(f"w{letter}", weight, x, ("out_features", x.shape[-1]))
        if bias is not None:
            check.matching(f"b{letter}", bias, x, (weight.shape[0],))


def _backward(
    needs: Sequence[bool], grads: Sequence[Tensor], x: Tensor, wq: Tensor, wk: Tensor, wv: Tensor,
    *biases: Tensor | None,
) -> tuple[Tensor | None, ...]:  # fmt: skip
    weights = (wq, wk, wv)
    needs_grad_x, needs_grad_weights, needs_grad_biases = needs[0], needs[1:4], needs[4:]
    if not (is_skinny(x) and all(fused_backward_is_profitable(x, weight) for weight in weights)):
        bias_sums = [
            as_matrix(grad).sum(0) if need else None
            for need, grad in zip(needs_grad_biases, grads, strict=True)
        ]
        return *linear_gradients(needs, grads, x, weights), *bias_sums
    per_projection = [
        _fused_backward(grads[i], x, weights[i], needs_grad_x, needs_grad_weights[i], needs_grad_biases[i])
        for i in range(3)
    ]
    (via_q, via_k, via_v), grad_weights, grad_biases = zip(*per_projection, strict=True)
    return mask_grads((via_q + via_k + via_v, *grad_weights, *grad_biases), needs)


_op = Op(
    "qkv_projection(Tensor x, Tensor wq, Tensor wk, Tensor wv, Tensor? bq, Tensor? bk, Tensor? bv)"
    " -> (Tensor, Tensor, Tensor)",
    check=_check,
    reference=reference.qkv_projection,
    backward=_backward,
    is_profitable=lambda x, *parameters: is_skinny(x),
)
_fused_backward = Op(
    "linear_gradients(Tensor grad, Tensor x, Tensor weight, bool needs_grad_x, bool needs_grad_weight,"
    " bool needs_grad_bias) -> (Tensor, Tensor, Tensor)",
    reference=layer_gradients,
    plan="common.linear_backward:plan",
)
