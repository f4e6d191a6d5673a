"""The query, key and value projections of an attention layer, in one launch."""

from collections.abc import Sequence

from torch import Tensor

from fusewright.ops.common.linear import as_matrix, is_small, kernel_wins, layer_gradients, linear_gradients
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
    """Return `(x @ wq.T + bq, x @ wk.T + bk, x @ wv.T + bv)` for `x[..., width]`.

    Weights are `[outputs, width]`, each with its own number of outputs. Any bias may be None.
    """
    if is_autocasting():
        x, wq, wk, wv, bq, bk, bv = autocast_like_linear(x, wq, wk, wv, bq, bk, bv)
    return _op(x, wq, wk, wv, bq, bk, bv)


def _check(x: Tensor, wq: Tensor, wk: Tensor, wv: Tensor, *biases: Tensor | None) -> None:
    check = Checks("qkv_projection")
    check.float_tensor("x", x)
    for letter, weight, bias in zip("qkv", (wq, wk, wv), biases, strict=True):
        check.matching(f"w{letter}", weight, x, ("outputs", x.shape[-1]))
        if bias is not None:
            check.matching(f"b{letter}", bias, x, (weight.shape[0],))


def _is_small(x: Tensor, *weights: Tensor) -> bool:
    return kernel_wins(x) and all(is_small(x, weight) for weight in weights)


def _backward(
    needs: Sequence[bool], grads: Sequence[Tensor], x: Tensor, *rest: Tensor
) -> tuple[Tensor | None, ...]:
    weights = rest[:3]
    if not _is_small(x, *weights):
        biases = [
            as_matrix(grad).sum(0) if need else None for need, grad in zip(needs[4:], grads, strict=True)
        ]
        return *linear_gradients(needs, grads, x, weights), *biases
    layers = [
        _small_gradients(grads[i], x, weights[i], needs[0], needs[1 + i], needs[4 + i]) for i in range(3)
    ]
    for_x, for_weights, for_biases = zip(*layers, strict=True)
    return mask_grads((for_x[0] + for_x[1] + for_x[2], *for_weights, *for_biases), needs)


_op = Op(
    "qkv_projection(Tensor x, Tensor wq, Tensor wk, Tensor wv, Tensor? bq, Tensor? bk, Tensor? bv)"
    " -> (Tensor, Tensor, Tensor)",
    check=_check,
    reference=reference.qkv_projection,
    backward=_backward,
    is_profitable=kernel_wins,
)
_small_gradients = Op(
    "linear_gradients(Tensor grad, Tensor x, Tensor weight, bool for_x, bool for_weight, bool for_bias)"
    " -> (Tensor, Tensor, Tensor)",
    reference=layer_gradients,
    plan="common.linear_backward:plan",
)
