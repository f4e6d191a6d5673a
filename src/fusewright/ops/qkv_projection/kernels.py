"""q, k, v = x @ wq.T + bq, x @ wk.T + bk, x @ wv.T + bv, with an optional RMS norm of x first.

One grid covers all three matrices, which stay where they are: nothing is concatenated, and the small
key and value products run beside the large one. Sums are float32, rounded once at the store.
"""

from dataclasses import replace

import triton
import triton.language as tl
from torch import Tensor

from fusewright.ops.common import projection
from fusewright.ops.common.projection import begin, linear_tile, tile_position
from fusewright.runtime.allocation import allocator
from fusewright.runtime.language import Constants, Pointer, Scalar, Strides
from fusewright.runtime.launch import Launch, strides_of
from fusewright.runtime.layout import RowView
from fusewright.runtime.op import Function
from fusewright.runtime.target import target_of


@triton.jit(do_not_specialize=["rows"])
def qkv_projection_kernel(
    x: Pointer, norm: Pointer, wq: Pointer, wk: Pointer, wv: Pointer, bq: Pointer, bk: Pointer, bv: Pointer,
    q: Pointer, k: Pointer, v: Pointer,
    rows: Scalar, outputs: tl.tuple, x_strides: Strides, w_strides: tl.tuple, eps: Scalar,
    WIDTH: tl.constexpr, TILE: Constants,
) -> None:  # fmt: skip
    begin(TILE)
    k_start = tl.cdiv(outputs[0], TILE.outputs)
    v_start = k_start + tl.cdiv(outputs[1], TILE.outputs)
    across = v_start + tl.cdiv(outputs[2], TILE.outputs)
    m, n = tile_position(rows, across, TILE)
    if n < k_start:
        linear_tile(
            x, norm, wq, bq, None, q, m, n, rows, outputs[0], x_strides, w_strides[0], eps, WIDTH, TILE
        )
    elif n < v_start:
        n -= k_start
        linear_tile(
            x, norm, wk, bk, None, k, m, n, rows, outputs[1], x_strides, w_strides[1], eps, WIDTH, TILE
        )
    else:
        n -= v_start
        linear_tile(
            x, norm, wv, bv, None, v, m, n, rows, outputs[2], x_strides, w_strides[2], eps, WIDTH, TILE
        )


def launcher(
    x: Tensor,
    weights: tuple[Tensor, ...],
    *,
    eps: float = 0.0,
    use_pdl: bool = False,
    tile: projection.Tile | None = None,
) -> Launch:
    rows = RowView(x)
    outputs = tuple(len(weight) for weight in weights)
    # Triton gives the kernel's branches two sets of pipeline buffers, so a tile may use only half.
    target = target_of(x.device)
    target = replace(target, shared_memory=target.shared_memory // 2)
    tile = tile or projection.config(rows.count, sum(outputs), rows.width, x.dtype, target, use_pdl=use_pdl)
    return Launch(
        qkv_projection_kernel,
        (tile.blocks(rows.count, *outputs),),
        x.device,
        rows=rows.count,
        outputs=outputs,
        x_strides=strides_of(x),
        w_strides=tuple(map(strides_of, weights)),
        eps=eps,
        WIDTH=rows.width,
        **tile.options(),
    )


def plan(x: Tensor, wq: Tensor, wk: Tensor, wv: Tensor, *biases: Tensor | None) -> Function:
    rows, launch = RowView(x), launcher(x, (wq, wk, wv))
    new_q, new_k, new_v = (allocator((*rows.leading, len(w)), x.dtype, x.device) for w in (wq, wk, wv))
    strided = any(bias is not None and not bias.is_contiguous() for bias in biases)

    def run(x: Tensor, wq: Tensor, wk: Tensor, wv: Tensor, *biases: Tensor | None) -> tuple[Tensor, ...]:
        q, k, v = new_q(), new_k(), new_v()
        if strided:
            biases = tuple(None if bias is None else bias.contiguous() for bias in biases)
        launch(rows(x), None, wq, wk, wv, *biases, q, k, v)
        return q, k, v

    return run
