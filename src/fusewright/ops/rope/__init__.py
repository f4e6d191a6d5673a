"""Rotary position embedding. Forward only, for the generator; not exported."""

from torch import Tensor

from fusewright.ops.rope import reference
from fusewright.runtime.checks import Checks
from fusewright.runtime.op import Op


def rope(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
    """Rotate `q` and `k`, both `[batch, heads, tokens, D]`, by `cos` and `sin`, `[batch or 1, tokens, R]`.

    Channel i pairs with channel i + R/2, and the channels from R on pass through.
    """
    return _op(q, k, cos, sin)


def _check(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor) -> None:
    check = Checks("rope")
    check.floats("q", q)
    check.beside("q", q, q, ("batch", "heads", "tokens", "channels"))
    batch, _, tokens, channels = q.shape
    check.beside("k", k, q, (batch, "heads", tokens, channels))
    check.beside("cos", cos, q, ("batch or 1", tokens, "rotated"), or_float32=True)
    check.beside("sin", sin, cos, tuple(cos.shape))
    if cos.shape[0] != 1 and cos.shape[0] != batch:
        check.fail("cos", f"have a batch of 1 or {batch}", cos.shape[0])
    if cos.shape[2] % 2 or cos.shape[2] > channels:
        check.fail("cos", f"have an even number of channels, at most {channels}", cos.shape[2])


_op = Op(
    "rope(Tensor q, Tensor k, Tensor cos, Tensor sin) -> (Tensor, Tensor)",
    check=_check,
    reference=reference.rope,
)
