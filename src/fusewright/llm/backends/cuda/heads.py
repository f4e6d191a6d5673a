"""What happens to q, k and v before attention, as prefill and decode both need it."""

from typing import NamedTuple

import triton
import triton.language as tl

from fusewright.llm.models.weights import Attention
from fusewright.runtime.language import Block, Constants


class Heads(NamedTuple):
    """See `AttentionSpec`."""

    rotary_dim: int
    q_stride: int  # from one query head to the next. With an output gate it is twice the head's size.
    eps: float
    norm_offset: float
    v_norm: bool
    query_growth: float
    query_growth_interval: int

    @staticmethod
    def of(attention: Attention) -> "Heads":
        spec, norm = attention.spec, attention.head_norm
        sizes = (spec.rope.rotary_dim, spec.head_dim * (1 + spec.output_gate))
        return Heads(
            *sizes, norm.eps, norm.offset, spec.v_norm, spec.query_growth, spec.query_growth_interval
        )


@triton.jit
def query_growth(position: Block, HEADS: Constants) -> Block:
    if HEADS.query_growth == 0:
        return 1.0
    else:
        return 1 + HEADS.query_growth * tl.log((1 + position // HEADS.query_growth_interval).to(tl.float32))


@triton.jit
def norm_values(v: Block, HEAD_DIM: tl.constexpr, HEADS: Constants) -> Block:
    """Of `[positions, channels]`, with zeros past the head's end."""
    if HEADS.v_norm:
        x = v.to(tl.float32)
        v = (x * tl.rsqrt(tl.sum(x * x, 1, keep_dims=True) / HEAD_DIM + HEADS.eps)).to(v.dtype)
    return v
