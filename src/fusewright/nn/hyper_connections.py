"""Hyper-connections: a residual stream widened into several (mHC, arXiv 2512.24880)."""

import math
import warnings
from typing import Any

import torch
from torch import Tensor, nn

from fusewright.nn.ffn import FusedFFN
from fusewright.ops.common.stream_checks import MAX_STREAMS, check_streams
from fusewright.ops.mhc_post import mhc_post
from fusewright.ops.mhc_pre import mhc_pre
from fusewright.ops.sinkhorn import check_iters_and_eps, sinkhorn
from fusewright.ops.stream_mix import stream_mix
from fusewright.runtime.checks import Checks


def expand_streams(x: Tensor, streams: int = 4) -> Tensor:
    """Copy `x[..., hidden_size]` into each stream of `[..., streams, hidden_size]`."""
    checks = Checks("expand_streams")
    checks.float_tensor("x", x)
    checks.integer("streams", streams, 1, MAX_STREAMS)
    return (
        x.unsqueeze(-2)
        .expand(*x.shape[:-1], streams, x.shape[-1])
        .clone(memory_format=torch.contiguous_format)
    )


def reduce_streams(x: Tensor) -> Tensor:
    """The mean over the streams of `x[..., streams, hidden_size]`, which undoes `expand_streams`."""
    check_streams(Checks("reduce_streams"), "x", x)
    return x.mean(-2)


class StreamMix(nn.Module):
    """`stream_mix` with learned matrices. At first it gives about the sum of its two inputs.

    `h_res` is the Sinkhorn of its logits. The other two are a softmax over the contracted index.
    """

    def __init__(
        self,
        streams: int,
        *,
        iters: int = 20,
        eps: float = 1e-6,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        checks = Checks("StreamMix")
        checks.integer("streams", streams, 1, MAX_STREAMS)
        check_iters_and_eps(checks, iters, eps)
        self.streams, self.iters, self.eps = streams, iters, eps
        self.res_logits, self.pre_logits, self.post_logits = (
            nn.Parameter(torch.empty(streams, streams, device=device, dtype=dtype)) for _ in range(3)
        )
        self.reset_parameters()

    @torch.no_grad()
    def reset_parameters(self) -> None:
        """Set all three matrices close to the identity."""
        for logits in (self.res_logits, self.pre_logits, self.post_logits):
            nn.init.eye_(logits).mul_(_diagonal_logit(self.streams))

    def matrices(self) -> tuple[Tensor, Tensor, Tensor]:
        """Return the mixing matrices `(h_res, h_pre, h_post)`, computed from their logits."""
        h_res = sinkhorn(self.res_logits, iters=self.iters, eps=self.eps)
        return h_res, self.pre_logits.softmax(0), self.post_logits.softmax(0)

    def forward(self, x: Tensor, transformed: Tensor) -> Tensor:
        """Mix the streams `x[..., streams, hidden_size]` with `transformed`, which has the same shape."""
        return stream_mix(x, transformed, *self.matrices())

    def extra_repr(self) -> str:
        return f"streams={self.streams}, iters={self.iters}"


class HyperConnection(nn.Module):
    """A per-token hyper-connection around `branch`, from streams `[..., streams, dim]` to the same.

    Further arguments go to the branch. If that returns a tuple, its first item is mixed in and the rest
    are returned after the streams. Initially the module adds about `branch(mean of the streams)` to each
    stream. `fn`, `scale` and `base` are those of transformers' `DeepseekV4HyperConnection`.
    """

    def __init__(
        self,
        branch: nn.Module,
        dim: int,
        streams: int = 4,
        *,
        iters: int = 20,
        eps: float = 1e-6,
        norm_eps: float = 1e-6,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        checks = Checks("HyperConnection")
        if not callable(branch):
            checks.fail("branch", "be a module", type(branch).__name__, TypeError)
        checks.integer("dim", dim, 1)
        checks.integer("streams", streams, 1, MAX_STREAMS)
        check_iters_and_eps(checks, iters, eps)
        checks.number("norm_eps", norm_eps, 0)
        _warn_of_a_second_residual(branch)
        self.branch, self.dim, self.streams = branch, dim, streams
        self.iters, self.eps, self.norm_eps = iters, eps, norm_eps
        num_logits = streams * (streams + 2)
        self.fn, self.scale, self.base = (
            nn.Parameter(torch.empty(shape, device=device, dtype=dtype))
            for shape in ((num_logits, streams * dim), (3,), (num_logits,))
        )
        self.reset_parameters()

    @torch.no_grad()
    def reset_parameters(self) -> None:
        """Initialise the mixing close to a plain residual connection. The branch is not reset."""
        n = self.streams
        nn.init.normal_(self.fn, std=(n * self.dim) ** -0.5)  # breaks the symmetry of equal streams
        nn.init.constant_(self.scale, 0.01)
        pre_bias, post_bias, comb_bias = self.base.split([n, n, n * n])
        pre_bias.fill_(-math.log(n - 1) if n > 1 else _diagonal_logit(1))  # pre = 1 / n
        post_bias.zero_()
        nn.init.eye_(comb_bias.view(n, n)).mul_(_diagonal_logit(n))

    def forward(self, x: Tensor, *args: Any, **kwargs: Any) -> Any:
        """Run the branch on a mix of the streams `x[..., streams, dim]`, and return the new streams."""
        if isinstance(x, Tensor) and x.shape[-2:] != (self.streams, self.dim):
            expected = f"have shape [..., {self.streams}, {self.dim}], as from expand_streams"
            Checks("HyperConnection").fail("x", expected, list(x.shape))
        post, comb, collapsed, streams = mhc_pre(
            x, self.fn, self.scale, self.base, iters=self.iters, eps=self.eps, norm_eps=self.norm_eps
        )
        y = self.branch(collapsed, *args, **kwargs)
        if isinstance(y, tuple):
            return mhc_post(streams, y[0], post, comb), *y[1:]
        return mhc_post(streams, y, post, comb)

    def extra_repr(self) -> str:
        return f"dim={self.dim}, streams={self.streams}, iters={self.iters}"


def _warn_of_a_second_residual(branch: object) -> None:
    for name, module in branch.named_modules(prefix="branch") if isinstance(branch, nn.Module) else ():
        if isinstance(module, FusedFFN) and module.residual:
            remedy = "Build it with residual=False."
        elif isinstance(module, (nn.TransformerEncoderLayer, nn.TransformerDecoderLayer)):
            remedy = "Wrap its attention and its feed-forward part one by one."
        else:
            continue
        warnings.warn(
            f"HyperConnection: {name}, a {type(module).__name__}, adds its own input, so the residual is"
            f" added twice. {remedy}",
            stacklevel=3,
        )
        return


def _diagonal_logit(n: int) -> float:
    """The logit that gets 99% of a softmax with n - 1 zeros: near the identity, but not saturated."""
    return math.log(99 * max(n - 1, 1))
