"""A mixture of SwiGLU experts with its router."""

from torch import Tensor

from fusewright.ops.moe import reference
from fusewright.runtime import gradients
from fusewright.runtime.autocast import autocast_like_linear
from fusewright.runtime.checks import Checks
from fusewright.runtime.op import Op

MAX_EXPERTS, MAX_TOP_K = 1024, 32  # one program ranks all the experts, in a loop that is unrolled


def moe(
    x: Tensor, w_router: Tensor, w_gate: Tensor, w_up: Tensor, w_down: Tensor, top_k: int, *,
    normalize: bool = True,
) -> Tensor:  # fmt: skip
    """Return the weighted sum of the `top_k` SwiGLU MLPs that `softmax(x @ w_router.T)` ranks highest.

    `x` is `[..., hidden_size]` and `w_router` is `[experts, hidden_size]`. `w_gate` and `w_up` are
    `[experts, intermediate_size, hidden_size]`, and `w_down` is `[experts, hidden_size, intermediate_size]`.
    The weights are the chosen probabilities, divided by their sum if `normalize`.
    """
    return _op(*autocast_like_linear(x, w_router, w_gate, w_up, w_down), top_k, normalize)


def _check(
    x: Tensor, w_router: Tensor, w_gate: Tensor, w_up: Tensor, w_down: Tensor, top_k: int, normalize: bool
) -> None:
    check = Checks("moe")
    check.float_tensor("x", x)
    check.matching("w_router", w_router, x, ("experts", hidden_size := x.shape[-1]))
    check.matching("w_gate", w_gate, x, (num_experts := w_router.shape[0], "intermediate_size", hidden_size))
    check.matching("w_up", w_up, x, tuple(w_gate.shape))
    check.matching("w_down", w_down, x, (num_experts, hidden_size, w_gate.shape[1]))
    check.integer("top_k", top_k, 1, num_experts)


def _is_supported(
    x: Tensor, w_router: Tensor, w_gate: Tensor, w_up: Tensor, w_down: Tensor, top_k: int, normalize: bool
) -> bool:
    return w_router.shape[0] <= MAX_EXPERTS and top_k <= MAX_TOP_K and w_gate.numel() > 0


_op = Op(
    "moe(Tensor x, Tensor w_router, Tensor w_gate, Tensor w_up, Tensor w_down, int top_k, bool normalize)"
    " -> Tensor",
    check=_check,
    reference=reference.moe,
    meta_impl=lambda x, *others: x.new_empty(x.shape),
    backward=gradients.through_reference,
    is_supported=_is_supported,
    limits=f"up to {MAX_EXPERTS} experts, which are not empty, and a top_k up to {MAX_TOP_K}",
    is_profitable=lambda *args: not gradients.requires_grad(*args),
)
