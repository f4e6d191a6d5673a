"""The GEMM grad @ w_down with SwiGLU's backward as its epilogue, which also recomputes the activation.

The activation's gradient never reaches global memory, which saves two of seven passes over tensors of
`[tokens, intermediate_size]`. It is accumulated in float32, and rounded as cuBLAS would round it.
M is the token count, N is intermediate_size, and K is hidden_size.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from fusewright.ops.common.projection import grouped_tile_position
from fusewright.ops.swiglu.kernels import swiglu_backward
from fusewright.ops.swiglu_mlp.reference import ActivationBackward
from fusewright.runtime.allocation import allocator
from fusewright.runtime.descriptors import tma_descriptor
from fusewright.runtime.language import Block, Constants, Pointer, Scalar, block_indices, dot, spin_wait
from fusewright.runtime.launch import Launch
from fusewright.runtime.layout import cdiv
from fusewright.runtime.target import Target, target_of


class Tile(NamedTuple):
    block_m: int
    block_n: int
    block_k: int
    epilogue_subtiles: int  # so that gate and up fit in registers beside the accumulator
    num_warps: int
    num_stages: int
    use_tma: bool = False  # which also makes the kernel persistent
    stagger: int = 0  # cycles between the starts of consecutive programs

    def num_tiles(self, M: int, N: int) -> int:
        return cdiv(M, self.block_m) * cdiv(N, self.block_n)


SMALL_TILE = Tile(64, 64, 32, epilogue_subtiles=1, num_warps=4, num_stages=2)
LARGE_TILE = Tile(128, 256, 64, epilogue_subtiles=4, num_warps=8, num_stages=4, use_tma=True)


def config(M: int, N: int, K: int, itemsize: int, target: Target) -> Tile | None:
    """None where cuBLAS followed by the SwiGLU kernel measured faster on an H100."""
    if itemsize != 2 or K % 8 or N % 8 or N > 2**20:  # offsets within a tile must fit in int32
        return None
    if K <= 128:
        return SMALL_TILE
    num_waves = LARGE_TILE.num_tiles(M, N) / target.num_sms  # an SM holds one tile at a time
    fills_gpu = num_waves > 2 and num_waves >= 0.85 * math.ceil(num_waves)
    if target.name != "sm_90" or K > 4096 or N % LARGE_TILE.block_n or not fills_gpu:
        return None
    return LARGE_TILE._replace(stagger=30_000 // target.num_sms) if num_waves >= 12 else LARGE_TILE


@triton.jit(do_not_specialize=["M"])
def swiglu_mlp_backward_kernel(
    grad: Pointer, w_down: Pointer, gate: Pointer, up: Pointer, grad_gate: Pointer, grad_up: Pointer,
    activation: Pointer, M: Scalar, K: tl.constexpr, N: tl.constexpr, EVEN_N: tl.constexpr,
    ACTIVATION: tl.constexpr, TILE: Constants,
) -> None:  # fmt: skip
    """All tensors are contiguous. `activation` may be None."""
    if TILE.stagger:  # in lockstep, all programs would run the mainloop, and then all stall in the epilogue
        spin_wait(tl.program_id(0) * TILE.stagger)
    num_pid_m, num_pid_n = tl.cdiv(M, TILE.block_m), tl.cdiv(N, TILE.block_n)
    for tile in tl.range(tl.program_id(0), num_pid_m * num_pid_n, tl.num_programs(0), flatten=TILE.use_tma):
        pid_m, pid_n = grouped_tile_position(tl.cast(tile, tl.int32), num_pid_m, num_pid_n, 16)
        acc = _mainloop(grad, w_down, pid_m, pid_n, M, K, N, TILE)
        start_m, start_n = pid_m.to(tl.int64) * TILE.block_m, pid_n * TILE.block_n
        valid_m = tl.minimum(M - start_m, TILE.block_m).to(tl.int32)
        valid_n = TILE.block_n if EVEN_N else N - start_n  # a constant saves registers
        subtiles = _split_columns(acc.to(gate.dtype.element_ty), TILE.epilogue_subtiles)
        base = start_m * N + start_n
        _epilogue(subtiles, gate, up, grad_gate, grad_up, activation, base, valid_m, valid_n, N, ACTIVATION)


@triton.jit
def _epilogue(
    subtiles: tl.tuple, gate: Pointer, up: Pointer, grad_gate: Pointer, grad_up: Pointer, activation: Pointer,
    base: Scalar, valid_m: Scalar, valid_n: Scalar, N: tl.constexpr, ACTIVATION: tl.constexpr,
) -> None:  # fmt: skip
    """Apply SwiGLU's backward to a tile of the activation's gradient, and store the results."""
    SUBTILE_N: tl.constexpr = subtiles[0].shape[1]
    m, n = tl.arange(0, subtiles[0].shape[0])[:, None], tl.arange(0, SUBTILE_N)[None, :]
    first_offsets, row_mask = base + (m * N + n), m < valid_m
    prefetched = _load_gate_up(gate, up, first_offsets, row_mask & (n < valid_n))
    for i in tl.static_range(len(subtiles)):
        g, u = prefetched
        offsets, mask = first_offsets + i * SUBTILE_N, row_mask & (n < valid_n - i * SUBTILE_N)
        if i + 1 < len(subtiles):  # before this subtile's stores, past which the loads could not be hoisted
            prefetched = _load_gate_up(
                gate, up, offsets + SUBTILE_N, row_mask & (n < valid_n - (i + 1) * SUBTILE_N)
            )
        dg, du, recomputed = swiglu_backward(
            subtiles[i].to(tl.float32), g.to(tl.float32), u.to(tl.float32), ACTIVATION
        )
        tl.store(grad_gate + offsets, dg, mask=mask)
        tl.store(grad_up + offsets, du, mask=mask)
        if activation is not None:
            tl.store(activation + offsets, recomputed, mask=mask)


@triton.jit
def _mainloop(
    grad: Pointer, w_down: Pointer, pid_m: Scalar, pid_n: Scalar, M: Scalar, K: tl.constexpr, N: tl.constexpr,
    TILE: Constants,
) -> Block:  # fmt: skip
    m, n = block_indices(pid_m, TILE.block_m)[:, None], block_indices(pid_n, TILE.block_n)[None, :]
    acc = tl.zeros((TILE.block_m, TILE.block_n), tl.float32)
    for start_k in range(0, K, TILE.block_k):
        if TILE.use_tma:
            a, b = grad.load([pid_m * TILE.block_m, start_k]), w_down.load([start_k, pid_n * TILE.block_n])
        else:
            k = start_k + tl.arange(0, TILE.block_k)
            a = tl.load(grad + m * K + k[None, :], mask=(m < M) & (k[None, :] < K), other=0.0)
            b = tl.load(w_down + k[:, None] * N + n, mask=(k[:, None] < K) & (n < N), other=0.0)
        acc = dot(a, b, acc)
    return acc


@triton.jit
def _split_columns(x: Block, COUNT: tl.constexpr) -> tl.tuple:
    """COUNT subtiles of adjacent columns."""
    if COUNT == 1:
        return (x,)
    else:
        left, right = tl.split(tl.permute(tl.reshape(x, (x.shape[0], 2, x.shape[1] // 2)), (0, 2, 1)))
        return _split_columns(left, COUNT // 2) + _split_columns(right, COUNT // 2)


@triton.jit
def _load_gate_up(gate: Pointer, up: Pointer, offsets: Block, mask: Block) -> tl.tuple:
    """They are read once, so they should not evict the GEMM's operands from L2."""
    g = tl.load(gate + offsets, mask=mask, eviction_policy="evict_first")
    return g, tl.load(up + offsets, mask=mask, eviction_policy="evict_first")


def plan(
    gate: Tensor, w_down: Tensor, needs_activation: bool, name: str, tile: Tile, fallback: ActivationBackward
) -> ActivationBackward:
    """`name` is the activation's. `fallback` runs when an operand is not 16-byte aligned, as TMA requires."""
    M, (K, N) = len(gate), w_down.shape
    descriptors, num_programs = {}, tile.num_tiles(M, N)
    if tile.use_tma:
        num_programs = min(num_programs, target_of(gate.device).num_sms)
        descriptors[0] = tma_descriptor((M, K), (K, 1), (tile.block_m, tile.block_k))
        descriptors[1] = tma_descriptor((K, N), (N, 1), (tile.block_k, tile.block_n))
    launch = Launch(
        swiglu_mlp_backward_kernel,
        (num_programs,),
        gate.device,
        descriptors,
        M=M,
        K=K,
        N=N,
        EVEN_N=N % tile.block_n == 0,
        ACTIVATION=name,
        TILE=tile,
        num_warps=tile.num_warps,
        num_stages=tile.num_stages,
    )
    new_out = allocator(gate.shape, gate.dtype, gate.device)

    def run(grad: Tensor, w_down: Tensor, gate: Tensor, up: Tensor, *_: Any) -> Sequence[Any]:
        grad, w_down = grad.contiguous(), w_down.contiguous()
        if descriptors and (grad.data_ptr() | w_down.data_ptr()) % 16:
            return fallback(grad, w_down, gate, up)
        grad_gate, grad_up, activation = new_out(), new_out(), new_out() if needs_activation else None
        launch(grad, w_down, gate, up, grad_gate, grad_up, activation)
        return grad_gate, grad_up, activation

    return run
