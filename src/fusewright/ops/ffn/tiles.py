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
from fusewright.ops.dropout_add.kernels import keep_mask, row_keys
from fusewright.ops.dropout_add.reference import threshold_and_scale
from fusewright.runtime.allocation import scratch
from fusewright.runtime.language import Block, Constants, Pointer, Scalar
from fusewright.runtime.launch import Launch, dispatch_tf32
from fusewright.runtime.launch.direct import SUPPORTED as GLUON_IS_SUPPORTED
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
    swap_ab: bool = False  # compute the transposed GEMMs, which allows a block_m of 8
    split_k: int = 1  # programs that split the intermediate dimension of one token tile
    precision: str = "ieee"  # for float32: "fp16x3", or an `input_precision`
    presplit: bool = False  # a launch before this one splits the weights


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
        return Config(64, 64, 4, 3)
    if hidden_size > 128:
        if rows_per_sm > 32:
            return _presplit(64, 32, 4, 2)
        return Config(8, 64, 4, 2, swap_ab=True)  # a block_m of 16 exceeds shared memory in Triton 3.8
    if rows_per_sm <= 16:
        return Config(8, 128, 8, 2, swap_ab=True) if rows_per_sm <= 8 else Config(16, 128, 8, 2)
    if rows_per_sm <= 64:
        return _presplit(32, 64, 4, 2)
    return _presplit(64, 64, 4, 2) if hidden_size < 128 else _presplit(128, 64, 8, 2)


def _presplit(block_m: int, block_n: int, num_warps: int, num_stages: int) -> Config:
    return Config(block_m, block_n, num_warps, num_stages, precision="fp16x3", presplit=True)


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
    rows_per_sm = M / target.num_sms
    config = _split_k_config(rows_per_sm, hidden_size, N, dtype)
    if dtype.itemsize == 4:
        if hidden_size <= 128 and rows_per_sm > 16:
            return _presplit(64, 64, 4, 2) if rows_per_sm <= 64 else _presplit(128, 32, 8, 3)
        if config and config.block_n == 128:
            return config
        return Config(16, 64 if hidden_size <= 128 else 32, 4, 2, split_k=config.split_k if config else 1)
    if config:
        return config._replace(num_stages=2) if config.block_m == 64 else config
    if rows_per_sm <= 16:
        return Config(16, 64, 4, 4 if hidden_size <= 128 else 3)
    return Config(64, 32, 4, 2) if hidden_size <= 128 else _wide_backward(128, 32, target)


def wgrad_config(M: int, hidden_size: int, N: int, dtype: torch.dtype, target: Target) -> Config:
    if dtype.itemsize == 4:
        if hidden_size > 128:
            return Config(16, 32, 4, 1)
        tile = Config(32, 32, 4, 1) if M <= 40 * target.num_sms else Config(32, 128, 8, 2)
        return tile._replace(precision="fp16x3")
    if hidden_size > 128:
        return _wide_backward(32, 128, target)
    return Config(64, 64, 4, 2) if M <= 16 * target.num_sms else Config(64, 128, 8, 3)


def _wide_backward(block_m: int, block_n: int, target: Target) -> Config:
    """A B200 takes more shared memory for each stage."""
    return Config(block_m, block_n, 8, 2 if target.has_tensor_memory else 3)


def _small_smem_config(M: int, hidden_size: int, N: int, dtype: torch.dtype, target: Target) -> Config:
    """For GPUs with less shared memory than the H100, and for float32 in tensor memory. Not tuned."""
    if target == INTERPRETER:  # its cost is per program
        if dtype.itemsize == 4 and M > 64:
            return _presplit(64, 64, 4, 1)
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
        act_p: float,
    ) -> None:
        self.x, self.device, self.target = x, x.device, target_of(x.device)
        self.M, self.shape = matrix_shape(x)[0], ProblemShape.of(w1, b1, w2)
        self.hidden_size = max(self.shape.padded_in, self.shape.padded_out)
        fits = self.target.has_large_smem and not (self.target.has_tensor_memory and x.dtype.itemsize == 4)
        self.config = (select_config if fits else _small_smem_config)(
            self.M, self.hidden_size, len(w1), x.dtype, self.target
        )
        self.num_m_tiles = cdiv(self.M, self.config.block_m)
        self.arguments = {  # that every kernel takes
            "M": self.M,
            "act_dropout": threshold_and_scale(act_p) if act_p else None,
            "SHAPE": self.shape,
            "ACT": Activation.of(activation, x.dtype, self.target),
        }

    def suits_warp_specialization(self, config: Config) -> bool:
        """Whether the kernel in `hopper` can take the forward pass, and is the faster."""
        shape, target = self.shape, self.target
        if target.name != "sm_90" or not GLUON_IS_SUPPORTED or not shape.intermediate_size:
            return False
        if shape.padded_in != 128 or shape.padded_out != 128:
            return False
        min_rows_per_sm = 64 if self.x.dtype == torch.float32 else 256
        if not min_rows_per_sm * target.num_sms < self.M < 2**30:  # TMA's coordinates have 32 bits
            return False
        if self.x.dtype == torch.float32:
            return config.presplit
        row_strides = shape.in_features, shape.out_features, shape.w1_row_stride, shape.w2_row_stride
        return shape.w1_col_stride == shape.w2_col_stride == 1 and all(s and s % 8 == 0 for s in row_strides)

    def workspace_allocator(self, padded_cols: int) -> Callable[[], Tensor | None]:
        """For the workspace of `split_k_reduce`, which is None without split-K."""
        if self.config.split_k == 1:
            return lambda: None
        size = self.num_m_tiles * (self.config.split_k * self.config.block_m * padded_cols + 2)
        return scratch(size, self.device)

    def config_for(self, tf32: bool) -> Config:
        """With the precision for float32: TF32 if `tf32`, or else the fastest that has float32 accuracy."""
        if self.x.dtype != torch.float32 or not self.target.is_nvidia:
            return self.config
        if tf32:
            return self.config._replace(precision="tf32", presplit=False)
        return self.config._replace(precision="tf32x3") if self.config.precision == "ieee" else self.config

    def launch(self, kernel: Any, num_programs: int, config: Config, **fixed: Any) -> Launch:
        options = {"num_warps": config.num_warps, "num_stages": config.num_stages}
        return Launch(kernel, (num_programs,), self.device, CFG=config, **self.arguments, **options, **fixed)

    def backward_launcher(self, kernel: Any, num_programs: int, **fixed: Any) -> Callable[..., None]:
        """Split products stay where TF32 is allowed, as the transposed TF32 tiles would not fit."""
        is_split = self.config.precision == "fp16x3"
        return dispatch_tf32(
            self.x,
            lambda tf32: self.launch(kernel, num_programs, self.config_for(tf32 and not is_split), **fixed),
        )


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
def drop_activations(tile: Block, seed: Pointer, offs_m: Block, offs_n: Block, dropout: tl.tuple) -> Block:
    """The dropout after the activation, if there is a `seed`. The offsets broadcast to the tile."""
    if seed is not None:
        threshold, scale = dropout
        tile = tl.where(keep_mask(row_keys(seed, offs_m), offs_n, threshold), tile * scale, 0.0)
    return tile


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
