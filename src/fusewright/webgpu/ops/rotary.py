"""Rotary position embedding (RoPE)."""

from typing import Any

from fusewright.runtime.checks import Checks
from fusewright.runtime.layout import cdiv
from fusewright.webgpu.core import Core
from fusewright.webgpu.ops.rowwise import check_grad_pair
from fusewright.webgpu.tensor import Tensor


def rope(self: Core, q: Tensor, k: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
    """Return `q` and `k` with the rotary position embedding applied, as `fusewright.rope` does.

    Compute `cos` and `sin` on the host: WGSL's are inaccurate at large angles.
    """
    _check_rope(self, "rope", q, k, cos, sin)
    return _rotate(self, q, cos, sin), _rotate(self, k, cos, sin)


def rope_backward(
    self: Core, grad_out: Any, q: Tensor, k: Tensor, cos: Tensor, sin: Tensor
) -> tuple[Tensor, Tensor]:
    """Return the gradients of `rope` for `q` and `k`. `grad_out` is a pair, one for each result."""
    _check_rope(self, "rope_backward", q, k, cos, sin)
    grad_q, grad_k = check_grad_pair("rope_backward", grad_out)
    self.check("rope_backward", "grad_out[0]", grad_q, q.shape)
    self.check("rope_backward", "grad_out[1]", grad_k, k.shape)
    return _rotate(self, grad_q, cos, sin, backward=True), _rotate(self, grad_k, cos, sin, backward=True)


def _check_rope(core: Core, op: str, q: Tensor, k: Tensor, cos: Tensor, sin: Tensor) -> None:
    core.check(op, "q", q, ("batch", "heads", "tokens", "channels"))
    batch_size, _, seqlen, head_dim = q.shape
    core.check(op, "k", k, (batch_size, "heads", seqlen, head_dim))
    core.check(op, "cos", cos, ("batch or 1", seqlen, "rotated"))
    core.check(op, "sin", sin, cos.shape)
    cos_batch_size, _, rotary_dim = cos.shape
    if cos_batch_size not in (1, batch_size):
        Checks(op).fail("cos", f"have a batch of 1 or {batch_size}", cos_batch_size)
    if rotary_dim % 2 or rotary_dim > head_dim:
        Checks(op).fail("cos", f"have an even number of channels, at most {head_dim}", rotary_dim)


def _rotate(core: Core, x: Tensor, cos: Tensor, sin: Tensor, *, backward: bool = False) -> Tensor:
    _, num_heads, seqlen, head_dim = x.shape
    cos_batch_size, _, rotary_dim = cos.shape
    out = core.empty(x.shape, op="rope")
    uniforms = {"count": x.size, "num_heads": num_heads, "seqlen": seqlen, "head_dim": head_dim}
    uniforms |= {"rotary_dim": rotary_dim, "cos_batch_size": cos_batch_size}
    reads = {"x": x, "cosines": cos, "sines": sin}
    core.run("rope", cdiv(x.size, 256), reads, {"out": out}, uniforms, BACKWARD=backward)
    return out
