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
    x: Pointer, norm_weight: Pointer, wq: Pointer, wk: Pointer, wv: Pointer,
    bq: Pointer, bk: Pointer, bv: Pointer, q: Pointer, k: Pointer, v: Pointer,
    M: Scalar, out_features: tl.tuple, x_strides: Strides, w_strides: tl.tuple, eps: Scalar,
    K: tl.constexpr, TILE: Constants,
) -> None:  # fmt: skip
    pdl_prologue(TILE)
    Nq, Nk, Nv = out_features
    wq_strides, wk_strides, wv_strides = w_strides
    k_start = tl.cdiv(Nq, TILE.block_n)
    v_start = k_start + tl.cdiv(Nk, TILE.block_n)
    num_pid_n = v_start + tl.cdiv(Nv, TILE.block_n)
    pid_m, pid_n = tile_position(M, num_pid_n, TILE)
    if pid_n < k_start:
        linear_tile(x, norm_weight, wq, bq, None, q, pid_m, pid_n, M, Nq, x_strides, wq_strides, eps, K, TILE)
    elif pid_n < v_start:
        pid_n -= k_start
        linear_tile(x, norm_weight, wk, bk, None, k, pid_m, pid_n, M, Nk, x_strides, wk_strides, eps, K, TILE)
    else:
        pid_n -= v_start
        linear_tile(x, norm_weight, wv, bv, None, v, pid_m, pid_n, M, Nv, x_strides, wv_strides, eps, K, TILE)


def launcher(
    x: Tensor,
    weights: tuple[Tensor, ...],
    *,
    eps: float = 0.0,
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
        eps=eps,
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
        launch(rows(x), None, wq, wk, wv, *biases, q, k, v)
        return q, k, v

    return run
