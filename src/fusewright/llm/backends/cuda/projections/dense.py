"""One launch for several dense matrices that share an input, as a GEMV or a tiled GEMM."""

from collections.abc import Sequence

import triton
import triton.language as tl
from torch import Tensor

from fusewright.llm.models.weights import RMSNorm
from fusewright.ops.common.pacing import NO_PACING, Pacing, wait_for_turn
from fusewright.ops.common.projection import (
    NO_FUSION,
    Fusion,
    Tile,
    find_weight,
    linear_tile,
    pdl_prologue,
    pick,
    tile_position,
)
from fusewright.runtime.language import Constants, Pointer, Scalar
from fusewright.runtime.launch import Launch


@triton.jit(do_not_specialize=["M"])
def linear_kernel(
    x: Pointer, norm_weight: Pointer, weights: tl.tuple, biases: tl.tuple, residual: Pointer, outs: tl.tuple,
    M: Scalar, out_features: tl.tuple, FUSION: Constants, K: tl.constexpr, TILE: Constants,
    PACING: Constants,
) -> None:  # fmt: skip
    """out = rms_norm(x) @ w.T + bias + residual, for contiguous tensors. All have a bias, or none has."""
    pdl_prologue(TILE)
    wait_for_turn(PACING)
    pid_m, pid_n, strides = 0, tl.program_id(0), (K, 1)
    if TILE.block_m > 16:
        pid_m, pid_n = tile_position(M, tl.num_programs(0) // tl.cdiv(M, TILE.block_m), TILE)
    index, pid_n = find_weight(pid_n, out_features, TILE.block_n)
    bias = None if biases[0] is None else pick(biases, index)
    linear_tile(
        x, norm_weight, pick(weights, index), bias, residual, pick(outs, index), pid_m, pid_n, M,
        pick(out_features, index), strides, strides, FUSION, K, TILE,
    )  # fmt: skip


def launcher(
    x: Tensor, weights: Sequence[Tensor], tile: Tile, fusion: Fusion = NO_FUSION, pacing: Pacing = NO_PACING
) -> Launch:
    """A tile of up to 16 rows must hold them all."""
    (M, K), out_features = x.shape, tuple(map(len, weights))
    grid = (tile.num_programs(M, *out_features),)
    sizes = {"M": M, "out_features": out_features, "K": K}
    return Launch(linear_kernel, grid, x.device, FUSION=fusion, PACING=pacing, **sizes, **tile.options())


def fusion_of(norm: RMSNorm | None, activation: str = NO_FUSION.activation) -> Fusion:
    return Fusion(activation=activation) if norm is None else Fusion(norm.eps, norm.offset, activation)
