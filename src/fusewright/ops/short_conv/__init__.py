"""A short causal depthwise convolution, with the gates and the activation that models put around it."""

from torch import Tensor

from fusewright.ops.short_conv import reference
from fusewright.runtime import gradients
from fusewright.runtime.autocast import autocast_like_linear
from fusewright.runtime.checks import Checks
from fusewright.runtime.op import Op

MAX_WIDTH = 8


def short_conv(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    pre_gate: Tensor | None = None,
    post_gate: Tensor | None = None,
    *,
    activation: str | None = None,
) -> Tensor:
    """Return `post_gate * activation(conv(pre_gate * x) + bias)`, where `activation` is None or `"silu"`.

    `x` and the gates are `[batch, tokens, channels]`. `weight` is `[channels, width]`, and its last column
    multiplies the current token.
    """
    return _op(*autocast_like_linear(x, weight, bias, pre_gate, post_gate), activation)


def _check(
    x: Tensor, weight: Tensor, bias: Tensor | None, pre_gate: Tensor | None, post_gate: Tensor | None,
    activation: str | None,
) -> None:  # fmt: skip
    check = Checks("short_conv")
    check.matching("x", x, x, ("batch", "tokens", "channels"))
    check.matching("weight", weight, x, (x.shape[2], "width"))
    check.integer("the width of weight", weight.shape[1], 1, MAX_WIDTH)
    if bias is not None:
        check.matching("bias", bias, x, (x.shape[2],))
    for name, gate in (("pre_gate", pre_gate), ("post_gate", post_gate)):
        if gate is not None:
            check.matching(name, gate, x, tuple(x.shape))
    if activation is not None:
        check.choice("activation", activation, ("silu",))


_op = Op(
    "short_conv(Tensor x, Tensor weight, Tensor? bias, Tensor? pre_gate, Tensor? post_gate, str? activation)"
    " -> Tensor",
    check=_check,
    reference=reference.short_conv,
    meta_impl=lambda x, *others: x.new_empty(x.shape),
    backward=gradients.through_reference,
    is_profitable=lambda *args: not gradients.requires_grad(*args),
    decomposition=reference.short_conv,
)
