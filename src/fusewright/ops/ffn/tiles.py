"""Tile configs of the FFN kernels, tuned by sweeps on an H100, and their shared device functions.

M is the token dimension and N the intermediate dimension. The other two dimensions are never tiled.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from fusewright.ops.common.activations import Activation
from fusewright.ops.common.sums import arrive_is_last, init_counter
from fusewright.runtime.allocation import scratch
from fusewright.runtime.language import Block, Constants, Pointer, Scalar
from fusewright.runtime.launch import Launch, dispatch_tf32
from fusewright.runtime.layout import cdiv, matrix_shape, mma_size
from fusewright.runtime.target import INTERPRETER, Target, target_of


class ProblemShape(NamedTuple):
    """The layer's sizes and weight strides. They are constexprs, so that odd values still vectorise."""

    in_features: int
    intermediate_size: int
    out_features: int
    padded_in: int
    padded_out: int
    w1_row_stride: int
    w1_col_stride: int
    w2_row_stride: int
    w2_col_stride: int
    b1_stride: int

    @staticmethod
    def of(w1: Tensor, b1: Tensor | None, w2: Tensor) -> "ProblemShape":
        (intermediate_size, in_features), out_features = w1.shape, len(w2)
        sizes = in_features, intermediate_size, out_features, mma_size(in_features), mma_size(out_features)
        return ProblemShape._make((*sizes, *w1.stride(), *w2.stride(), 0 if b1 is None else b1.stride(0)))


class Config(NamedTuple):
    block_m: int
    block_n: int
    num_warps: int
    num_stages: int
    maxnreg: int = 0  # register cap per thread, to fit two CTAs on an SM
    swap_ab: bool = False  # compute the transposed GEMMs, which allows a block_m of 8
    split_k: int = 1  # programs that split the intermediate dimension of one token tile
    precision: str = "ieee"  # `input_precision` for float32


def forward_config(M: int, hidden_size: int, N: int, dtype: torch.dtype, target: Target) -> Config:
    rows_per_sm = M / target.num_sms
    if config := _split_k_config(rows_per_sm, hidden_size, N, dtype):
        return config
    if dtype.itemsize == 2:
        if hidden_size > 128:
            if rows_per_sm <= 16:
                return Config(16, 64, 4, 4)
            return Config(64, 64, 4, 3) if rows_per_sm <= 64 else Config(128, 32, 8, 3)
        if rows_per_sm <= 16:
            return Config(16, 128, 8, 3)
        if rows_per_sm > 512 and hidden_size == 128:
            # With two CTAs per SM, one's activation overlaps the other's GEMMs.
            return Config(128, 64, 8, 2, maxnreg=128)
        return Config(64, 64, 4, 3)
    if hidden_size > 128:
        return Config(8, 64, 4, 2, swap_ab=True)  # a block_m of 16 exceeds shared memory in Triton 3.8
    if rows_per_sm <= 32:
        return Config(8, 128, 8, 2, swap_ab=True) if rows_per_sm <= 8 else Config(16, 128, 8, 2)
    if hidden_size < 128:
        return Config(64, 32, 4, 2)
    return Config(32, 64, 4, 2) if rows_per_sm <= 96 else Config(128, 32, 8, 2)


def _split_k_config(rows_per_sm: float, hidden_size: int, N: int, dtype: torch.dtype) -> Config | None:
    """With few tokens per SM a program is bound by reading the weights, so split them across programs.

    Returns None for many tokens, or for weights so small that the reduction would cost more than it saves.
    """
    if N < 512 or hidden_size * N * dtype.itemsize <= 2**17:
        return None
    if dtype.itemsize == 2:
        if rows_per_sm <= 8:
            return Config(16 if rows_per_sm <= 4 else 32, 64, 4, 3, split_k=8 if rows_per_sm <= 2 else 4)
        if rows_per_sm <= 16:
            return Config(32, 64, 4, 3, split_k=2) if N <= 1024 else Config(64, 64, 4, 3, split_k=4)
        return Config(64, 64, 4, 3, split_k=2) if rows_per_sm <= 32 else None
    if rows_per_sm <= 1:
        return Config(8, 64, 4, 2, swap_ab=True, split_k=8)
    if hidden_size > 128:
        split_k = 8 if rows_per_sm <= 4 else 4 if rows_per_sm <= 8 else 2
        return Config(16, 32, 4, 2, split_k=split_k) if rows_per_sm <= 16 else None
    if rows_per_sm <= 4:
        return Config(16, 128, 8, 1, split_k=4)
    return Config(16, 64, 4, 2, split_k=4) if rows_per_sm <= 8 else None


def dgrad_config(M: int, hidden_size: int, N: int, dtype: torch.dtype, target: Target) -> Config:
    config = _split_k_config(M / target.num_sms, hidden_size, N, dtype)
    if dtype.itemsize == 4:
        return Config(16, 64 if hidden_size <= 128 else 32, 4, 2, split_k=config.split_k if config else 1)
    if config:
        return config._replace(num_stages=2) if config.block_m == 64 else config
    if M <= 16 * target.num_sms:
        return Config(16, 64, 4, 4 if hidden_size <= 128 else 3)
    return Config(64, 32, 4, 2) if hidden_size <= 128 else Config(128, 32, 8, 3)


def wgrad_config(M: int, hidden_size: int, N: int, dtype: torch.dtype, target: Target) -> Config:
    if dtype.itemsize == 4:
        return Config(32 if hidden_size <= 128 else 16, 32, 4, 1)
    if hidden_size > 128:
        return Config(32, 128, 8, 3)
    return Config(64, 64, 4, 2) if M <= 16 * target.num_sms else Config(64, 128, 8, 3)


def _small_smem_config(M: int, hidden_size: int, N: int, dtype: torch.dtype, target: Target) -> Config:
    """For GPUs with less shared memory than the H100. Not tuned."""
    if target == INTERPRETER:  # its cost is per program
        return Config(64, 64, 4, 1, swap_ab=M < 32, split_k=2 if M <= 64 < N else 1)
    if hidden_size * dtype.itemsize > 256:
        return Config(32, 32, 4, 1) if hidden_size * dtype.itemsize <= 512 else Config(16, 16, 4, 1)
    return Config(16 if M <= 16 * target.num_sms else 64, 32, 4, 2)


class Tiling:
    """A problem shape, and the config that one of the kernels uses for it."""

    def __init__(
        self,
        select_config: Callable[..., Config],
        x: Tensor,
        w1: Tensor,
        b1: Tensor | None,
        w2: Tensor,
        activation: str,
    ) -> None:
        self.x, self.target = x, target_of(x.device)
        self.M, self.shape = matrix_shape(x)[0], ProblemShape.of(w1, b1, w2)
        self.hidden_size = max(self.shape.padded_in, self.shape.padded_out)
        self.config = (select_config if self.target.has_large_smem else _small_smem_config)(
            self.M, self.hidden_size, len(w1), x.dtype, self.target
        )
        self.num_m_tiles = cdiv(self.M, self.config.block_m)
        self.activation = Activation.of(activation, x.dtype, self.target)

    def workspace_allocator(self, padded_cols: int) -> Callable[[], Tensor | None]:
        """For the workspace of `split_k_reduce`, which is None without split-K."""
        if self.config.split_k == 1:
            return lambda: None
        size = self.num_m_tiles * (self.config.split_k * self.config.block_m * padded_cols + 2)
        return scratch(size, self.x.device)

    def launcher(self, kernel: Any, num_programs: int, **fixed: Any) -> Callable[..., None]:
        def launch(tf32: bool) -> Launch:
            config = self.config
            if self.x.dtype == torch.float32 and self.target.is_nvidia:
                config = config._replace(precision="tf32" if tf32 else "tf32x3")
            options = {"num_warps": config.num_warps, "num_stages": config.num_stages}
            options |= {"maxnreg": config.maxnreg} if config.maxnreg else {}
            common = {"M": self.M, "SHAPE": self.shape, "CFG": config, "ACT": self.activation}
            return Launch(kernel, (num_programs,), self.x.device, **common, **options, **fixed)

        return dispatch_tf32(self.x, launch)


@triton.jit
def split_k_init(workspace: Pointer, PADDED_COLS: tl.constexpr, CFG: Constants) -> tl.tuple:
    """Return this program's token tile, its split, and the tile's arrival counter.

    `workspace` holds one accumulator per program, followed by one int64 counter per token tile.
    """
    pid_m, counter = tl.program_id(0) // CFG.split_k, 0
    if CFG.split_k > 1:
        counters = (workspace + tl.num_programs(0) * CFG.block_m * PADDED_COLS).to(tl.pointer_type(tl.int64))
        counter = counters + pid_m
        init_counter(counter)
    return pid_m, tl.program_id(0) % CFG.split_k, counter


@triton.jit
def split_k_reduce(acc: Block, workspace: Pointer, counter: Pointer, CFG: Constants) -> tl.tuple:
    """Return whether this program is the last of its tile to finish, and if so the sum over all splits."""
    is_last = True
    if CFG.split_k > 1:
        workspace += tl.arange(0, CFG.block_m)[:, None] * acc.shape[1] + tl.arange(0, acc.shape[1])[None, :]
        tl.store(workspace + tl.program_id(0) * acc.numel, acc)
        is_last = arrive_is_last(counter, CFG.split_k)
        first_pid = tl.program_id(0) // CFG.split_k * CFG.split_k
        if is_last:
            acc = tl.zeros_like(acc)
            for split in tl.static_range(CFG.split_k):
                acc += tl.load(workspace + (first_pid + split) * acc.numel, cache_modifier=".cg")
    return is_last, acc


@triton.jit
def load_rows(x: Pointer, rows: Block, n_rows: Scalar, N_COLS: tl.constexpr, PADDED: tl.constexpr) -> Block:
    """A `[rows, PADDED]` tile of a contiguous matrix, with zeros out of bounds."""
    cols = tl.arange(0, PADDED)[None, :]
    return tl.load(
        x + rows[:, None] * N_COLS + cols, mask=(rows < n_rows)[:, None] & (cols < N_COLS), other=0.0
    )


@triton.jit
def store_rows(out: Pointer, rows: Block, n_rows: Scalar, N_COLS: tl.constexpr, values: Block) -> None:
    cols = tl.arange(0, values.shape[1])[None, :]
    tl.store(out + rows[:, None] * N_COLS + cols, values, mask=(rows < n_rows)[:, None] & (cols < N_COLS))


@triton.jit
def load_weights(w1: Pointer, b1: Pointer, w2: Pointer, offs_n: Block, SHAPE: Constants) -> tl.tuple:
    """Return `w1[offs_n]`, `b1[offs_n]` in float32, and `w2[:, offs_n]`.

    Out of bounds they are zero. Every activation maps 0 to 0, so the padding contributes nothing.
    """
    N: tl.constexpr = SHAPE.intermediate_size
    W1_EXTENT: tl.constexpr = N * SHAPE.w1_row_stride + SHAPE.in_features * SHAPE.w1_col_stride
    W2_EXTENT: tl.constexpr = SHAPE.out_features * SHAPE.w2_row_stride + N * SHAPE.w2_col_stride
    offs_in, offs_out = tl.arange(0, SHAPE.padded_in)[None, :], tl.arange(0, SHAPE.padded_out)[:, None]
    if max(W1_EXTENT, W2_EXTENT) >= 2**30:
        offs_n, offs_in, offs_out = offs_n.to(tl.int64), offs_in.to(tl.int64), offs_out.to(tl.int64)
    mask_n = tl.full(offs_n.shape, True, tl.int1) if N % offs_n.shape[0] == 0 else offs_n < N
    w1_tile = tl.load(
        w1 + offs_n[:, None] * SHAPE.w1_row_stride + offs_in * SHAPE.w1_col_stride,
        mask=mask_n[:, None] & (offs_in < SHAPE.in_features),
        other=0.0,
    )
    w2_tile = tl.load(
        w2 + offs_out * SHAPE.w2_row_stride + offs_n[None, :] * SHAPE.w2_col_stride,
        mask=mask_n[None, :] & (offs_out < SHAPE.out_features),
        other=0.0,
    )
    bias = tl.zeros(offs_n.shape, tl.float32)
    if b1 is not None:
        bias = tl.load(b1 + offs_n * SHAPE.b1_stride, mask=mask_n, other=0.0).to(tl.float32)
    return w1_tile, bias, w2_tile
