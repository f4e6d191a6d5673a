"""q, k, v = x @ wq.T + bq, x @ wk.T + bk, x @ wv.T + bv, with an optional RMS norm of x first.

One grid covers all three weights without concatenating them, so the small key and value matmuls run
alongside the large one. Accumulation is in float32, rounded once at the store.
"""

from dataclasses import replace

import triton
import triton.language as tl
from torch import Tensor

from fusewright.ops.common import projection
from fusewright.ops.common.projection import linear_tile, pdl_prologue, tile_position
from fusewright.runtime.allocation import allocator
from fusewright.runtime.language import Constants, Pointer, Scalar, Strides
from fusewright.runtime.launch import Launch, strides_of
from fusewright.runtime.layout import RowView, matrix_shape
from fusewright.runtime.op import Function
from fusewright.runtime.target import target_of


@triton.jit(do_not_specialize=["M"])
def qkv_projection_kernel(
    x: Pointer, norm_weight: Pointer, weights: tl.tuple, biases: tl.tuple, outs: tl.tuple, M: Scalar,
    out_features: tl.tuple, x_strides: Strides, w_strides: tl.tuple, FUSION: Constants, K: tl.constexpr,
    TILE: Constants,
) -> None:  # fmt: skip
    """The generator's layers have from one to four such weights."""
    pdl_prologue(TILE)
    num_pid_n = 0
    for i in tl.static_range(len(weights)):
        num_pid_n += tl.cdiv(out_features[i], TILE.block_n)
    pid_m, pid_n = tile_position(M, num_pid_n, TILE)
    for i in tl.static_range(len(weights)):
        if (pid_n >= 0) & (pid_n < tl.cdiv(out_features[i], TILE.block_n)):
            linear_tile(
                x, norm_weight, weights[i], biases[i], None, outs[i], pid_m, pid_n, M, out_features[i],
                x_strides, w_strides[i], FUSION, K, TILE,
            )  # fmt: skip
        pid_n -= tl.cdiv(out_features[i], TILE.block_n)


def launcher(
    x: Tensor,
    weights: tuple[Tensor, ...],
    *,
    fusion: projection.Fusion = projection.NO_FUSION,
    use_pdl: bool = False,
    tile: projection.Tile | None = None,
) -> Launch:
    M, K = matrix_shape(x)
    out_features = tuple(len(weight) for weight in weights)
    # Triton allocates two sets of pipeline buffers for the kernel's branches, so a tile may use only half.
    target = target_of(x.device)
    target = replace(target, shared_memory=target.shared_memory // 2)
    tile = tile or projection.config(M, sum(out_features), K, x.dtype, target, use_pdl=use_pdl)
    return Launch(
        qkv_projection_kernel,
        (tile.num_programs(M, *out_features),),
        x.device,
        M=M,
        out_features=out_features,
        x_strides=strides_of(x),
        w_strides=tuple(map(strides_of, weights)),
        FUSION=fusion,
        K=K,
        **tile.options(),
    )


def plan(x: Tensor, wq: Tensor, wk: Tensor, wv: Tensor, *biases: Tensor | None) -> Function:
    rows, launch = RowView(x), launcher(x, (wq, wk, wv))
    new_q, new_k, new_v = (allocator((*rows.leading, len(w)), x.dtype, x.device) for w in (wq, wk, wv))
    has_strided_bias = any(bias is not None and not bias.is_contiguous() for bias in biases)

    def run(x: Tensor, wq: Tensor, wk: Tensor, wv: Tensor, *biases: Tensor | None) -> tuple[Tensor, ...]:
        q, k, v = new_q(), new_k(), new_v()
        if has_strided_bias:
            biases = tuple(None if bias is None else bias.contiguous() for bias in biases)
        launch(rows(x), None, (wq, wk, wv), biases, (q, k, v))
        return q, k, v

    return run
