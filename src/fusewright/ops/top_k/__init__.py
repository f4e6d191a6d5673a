"""The k largest entries of each row, in a deterministic order."""

from torch import Tensor

from fusewright.ops.top_k import reference
from fusewright.runtime.checks import Checks
from fusewright.runtime.op import Op

MAX_COLS = 2**24


def top_k(x: Tensor, k: int) -> tuple[Tensor, Tensor]:
    """Return `(values, indices)` of the `k` largest entries of the last dimension, descending.

    Among equal values the lower index comes first, and NaN counts as the largest. No gradient.
    """
    return _op(x.detach() if isinstance(x, Tensor) and x.requires_grad else x, k)


def _check(x: Tensor, k: int) -> None:
    check = Checks("top_k")
    check.float_tensor("x", x)
    check.integer("the last dimension of x", x.shape[-1], 0, MAX_COLS)
    check.integer("k", k, 0, x.shape[-1])


_op = Op(
    "top_k(Tensor x, SymInt k) -> (Tensor, Tensor)",
    check=_check,
    reference=reference.top_k,
    # On an H100, sorting 151,936 entries is five times faster than selecting 1,024 of them.
    is_profitable=lambda x, k: k <= 128,
)
