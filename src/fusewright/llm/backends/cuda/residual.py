"""The end of a residual branch, for a GEMM that cannot finish it alone, fused with the next RMS norm.

That GEMM has either split K, or is followed by a norm of its whole output row. It leaves float32 sums.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from fusewright.llm.models.weights import OutputLinear, RMSNorm
from fusewright.runtime.language import (
    Block,
    Constants,
    Pointer,
    norm_scale,
    pdl_launch_dependents,
    pdl_wait,
)
from fusewright.runtime.launch import Launch
from fusewright.runtime.layout import clamp, next_power_of_2


class Config(NamedTuple):
    size: int
    block: int
    split_k: int
    multiplier: float
    post_eps: float
    post_offset: float
    eps: float
    offset: float
    use_pdl: bool
    is_one_row: bool


class PendingAdd(NamedTuple):
    sums: Tensor  # [rows, split_k, size], without the bias
    linear: OutputLinear

    @property
    def kind(self) -> tuple[object, ...]:
        """Those of one kind and shape can share a launcher."""
        linear, post = self.linear, self.linear.post_norm
        return linear.bias is None, linear.layer_scalar is None, linear.multiplier, post and post.eps

    def launcher(self, norm: RMSNorm | None, use_pdl: bool) -> Launch:
        (rows, split_k, size), post = self.sums.shape, self.linear.post_norm
        norms = [value for own in (post, norm) for value in ((own.eps, own.offset) if own else (0.0, 0.0))]
        config = Config._make(
            (size, next_power_of_2(size), split_k, self.linear.multiplier, *norms, use_pdl, rows == 1)
        )
        options = {"num_warps": clamp(config.block // 256, 1, 16), "launch_pdl": use_pdl}
        return Launch(add_norm_kernel, (rows,), self.sums.device, C=config, **options)

    def arguments(
        self, residual: Tensor, norm: RMSNorm | None, out: Tensor | None
    ) -> tuple[Tensor | None, ...]:
        linear = self.linear
        post_weight, weight = (own.weight if own else None for own in (linear.post_norm, norm))
        return self.sums, linear.bias, post_weight, linear.layer_scalar, residual, weight, out


@triton.jit
def add_norm_kernel(
    sums: Pointer, bias: Pointer, post_weight: Pointer, layer_scalar: Pointer, residual: Pointer,
    weight: Pointer, out: Pointer, C: Constants,
) -> None:  # fmt: skip
    """Update `residual` as `OutputLinear` says. Then, if there is a `weight`, `out = rms_norm(residual)`."""
    pdl_launch_dependents(C.use_pdl and C.is_one_row)  # a GEMV loads its weights meanwhile
    row, n = tl.program_id(0).to(tl.int64), tl.arange(0, C.block)
    x, post_scale, scale = _load(bias, n, C), _load(post_weight, n, C), _load(weight, n, C)
    scalar = 1.0 if layer_scalar is None else tl.load(layer_scalar).to(tl.float32)
    pdl_wait(C.use_pdl)
    pdl_launch_dependents(C.use_pdl and not C.is_one_row)
    before = _load(residual + row * C.size, n, C)
    for split in tl.static_range(C.split_k):
        x += _load(sums + (row * C.split_k + split) * C.size, n, C)
    if post_weight is not None:
        x *= tl.rsqrt(tl.sum(x * x) / C.size + C.post_eps) * norm_scale(post_scale, C.post_offset)
    x = ((before + x * C.multiplier) * scalar).to(residual.dtype.element_ty).to(tl.float32)
    if weight is not None:
        rstd = tl.rsqrt(tl.sum(x * x) / C.size + C.eps)
        tl.store(out + row * C.size + n, x * rstd * norm_scale(scale, C.offset), mask=n < C.size)
    tl.debug_barrier()  # every thread has read the residual
    tl.store(residual + row * C.size + n, x, mask=n < C.size)


@triton.jit
def _load(vector: Pointer, n: Block, C: Constants) -> Block:
    if vector is None:
        return tl.zeros(n.shape, tl.float32)
    else:
        return tl.load(vector + n, mask=n < C.size, other=0.0).to(tl.float32)
