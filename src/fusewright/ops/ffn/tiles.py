"""How the feed-forward kernels cut up their work, by sweeps on an H100, and the loads they share."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from fusewright.ops.common.activations import Activation
from fusewright.ops.common.sums import ends_last, take_ticket
from fusewright.runtime.allocation import scratch
from fusewright.runtime.language import Block, Constants, Pointer, Scalar
from fusewright.runtime.launch import Launch, dispatch_tf32
from fusewright.runtime.layout import cdiv, matrix_shape, mma_size
from fusewright.runtime.target import INTERPRETER, Target, target_of


class Sizes(NamedTuple):
    """The layer's sizes and its weights' strides. They are compiled in, so odd ones still vectorise."""

    inputs: int
    hidden: int
    outputs: int
    padded_inputs: int
    padded_outputs: int
    w1_row: int
    w1_column: int
    w2_row: int
    w2_column: int
    b1_step: int

    @staticmethod
    def of(w1: Tensor, b1: Tensor | None, w2: Tensor) -> "Sizes":
        (hidden, inputs), outputs = w1.shape, len(w2)
        padded = [mma_size(size) for size in (inputs, outputs)]
        return Sizes._make(
            (inputs, hidden, outputs, *padded, *w1.stride(), *w2.stride(), 0 if b1 is None else b1.stride(0))
        )


class Tile(NamedTuple):
    rows: int  # tokens at a time
    units: int  # hidden units at a time
    warps: int
    stages: int
    registers: int = 0  # a cap per thread, so that a second block fits beside the first
    turned: bool = False  # compute the transpose, which lets a block take only 8 tokens
    splits: int = 1  # blocks that share the hidden units of the same tokens
    precision: str = "ieee"  # of float32 products


def forward_tile(rows: int, width: int, hidden: int, dtype: torch.dtype, target: Target) -> Tile:
    each = rows / target.num_sms
    if shared := _sharing_tile(each, width, hidden, dtype):
        return shared
    if dtype.itemsize == 2:
        if width > 128:
            return (
                Tile(16, 64, 4, 4)
                if each <= 16
                else Tile(64, 64, 4, 3)
                if each <= 64
                else Tile(128, 32, 8, 3)
            )
        if each <= 16:
            return Tile(16, 128, 8, 3)
        # Two blocks on a multiprocessor overlap one's activation with the other's products.
        return Tile(128, 64, 8, 2, registers=128) if each > 512 and width == 128 else Tile(64, 64, 4, 3)
    if width > 128:
        return Tile(8, 64, 4, 2, turned=True)  # 16 rows outgrow shared memory in Triton 3.8
    if each <= 32:
        return Tile(8, 128, 8, 2, turned=True) if each <= 8 else Tile(16, 128, 8, 2)
    return Tile(64, 32, 4, 2) if width < 128 else Tile(32, 64, 4, 2) if each <= 96 else Tile(128, 32, 8, 2)


def _sharing_tile(each: float, width: int, hidden: int, dtype: torch.dtype) -> Tile | None:
    """With few tokens for `each` multiprocessor, a block's time is reading the weights. So they are shared
    out, unless they are so few that adding up the shares would cost more than that saves.
    """
    if hidden < 512 or width * hidden * dtype.itemsize <= 2**17:
        return None
    if dtype.itemsize == 2:
        if each <= 8:
            return Tile(16 if each <= 4 else 32, 64, 4, 3, splits=8 if each <= 2 else 4)
        if each <= 16:
            return Tile(32, 64, 4, 3, splits=2) if hidden <= 1024 else Tile(64, 64, 4, 3, splits=4)
        return Tile(64, 64, 4, 3, splits=2) if each <= 32 else None
    if each <= 1:
        return Tile(8, 64, 4, 2, turned=True, splits=8)
    if width > 128:
        return Tile(16, 32, 4, 2, splits=8 if each <= 4 else 4 if each <= 8 else 2) if each <= 16 else None
    return Tile(16, 128, 8, 1, splits=4) if each <= 4 else Tile(16, 64, 4, 2, splits=4) if each <= 8 else None


def input_tile(rows: int, width: int, hidden: int, dtype: torch.dtype, target: Target) -> Tile:
    shared = _sharing_tile(rows / target.num_sms, width, hidden, dtype)
    if dtype.itemsize == 4:
        return Tile(16, 64 if width <= 128 else 32, 4, 2, splits=shared.splits if shared else 1)
    if shared:
        return shared._replace(stages=2) if shared.rows == 64 else shared
    if rows <= 16 * target.num_sms:
        return Tile(16, 64, 4, 4 if width <= 128 else 3)
    return Tile(64, 32, 4, 2) if width <= 128 else Tile(128, 32, 8, 3)


def weights_tile(rows: int, width: int, hidden: int, dtype: torch.dtype, target: Target) -> Tile:
    if dtype.itemsize == 4:
        return Tile(32 if width <= 128 else 16, 32, 4, 1)
    if width > 128:
        return Tile(32, 128, 8, 3)
    return Tile(64, 64, 4, 2) if rows <= 16 * target.num_sms else Tile(64, 128, 8, 3)


def _modest_tile(rows: int, width: int, hidden: int, dtype: torch.dtype, target: Target) -> Tile:
    """For cards without the H100's shared memory, on which nothing has been measured."""
    if target == INTERPRETER:  # it pays by the block
        return Tile(64, 64, 4, 1, turned=rows < 32, splits=2 if rows <= 64 < hidden else 1)
    if width * dtype.itemsize > 256:
        return Tile(32, 32, 4, 1) if width * dtype.itemsize <= 512 else Tile(16, 16, 4, 1)
    return Tile(16 if rows <= 16 * target.num_sms else 64, 32, 4, 2)


class Layout:
    """One kernel's tiling of one problem."""

    def __init__(
        self,
        choose: Callable[..., Tile],
        x: Tensor,
        w1: Tensor,
        b1: Tensor | None,
        w2: Tensor,
        activation: str,
    ) -> None:
        self.x, self.target = x, target_of(x.device)
        self.rows, self.sizes = matrix_shape(x)[0], Sizes.of(w1, b1, w2)
        self.width = max(self.sizes.padded_inputs, self.sizes.padded_outputs)
        self.tile = (choose if self.target.has_large_smem else _modest_tile)(
            self.rows, self.width, len(w1), x.dtype, self.target
        )
        self.row_blocks = cdiv(self.rows, self.tile.rows)
        self.activation = Activation.of(activation, x.dtype, self.target)

    def new_sums(self, padded_width: int) -> Callable[[], Tensor | None]:
        """Allocates what `add_splits` needs, if anything."""
        if self.tile.splits == 1:
            return lambda: None
        size = self.row_blocks * (self.tile.splits * self.tile.rows * padded_width + 2)
        return scratch(size, self.x.device)

    def launcher(self, kernel: Any, blocks: int, **fixed: Any) -> Callable[..., None]:
        def launch(tf32: bool) -> Launch:
            tile = self.tile
            if self.x.dtype == torch.float32 and self.target.is_nvidia:
                tile = tile._replace(precision="tf32" if tf32 else "tf32x3")
            options = {"num_warps": tile.warps, "num_stages": tile.stages}
            options |= {"maxnreg": tile.registers} if tile.registers else {}
            shared = {"rows": self.rows, "S": self.sizes, "TILE": tile, "KIND": self.activation}
            return Launch(kernel, (blocks,), self.x.device, **shared, **options, **fixed)

        return dispatch_tf32(self.x, launch)


@triton.jit
def join_splits(sums: Pointer, PADDED: tl.constexpr, TILE: Constants) -> tl.tuple:
    """This block's tile of rows, which share of the hidden units it takes, and the tile's ticket.

    `sums` has room for the result of every block, and after that for the tickets.
    """
    block, ticket = tl.program_id(0) // TILE.splits, 0
    if TILE.splits > 1:
        ticket = (sums + tl.num_programs(0) * TILE.rows * PADDED).to(tl.pointer_type(tl.int64)) + block
        take_ticket(ticket)
    return block, tl.program_id(0) % TILE.splits, ticket


@triton.jit
def add_splits(total: Block, sums: Pointer, ticket: Pointer, TILE: Constants) -> tl.tuple:
    """Whether this block is the last of its tile to end, and if so the sum of all their totals."""
    last = True
    if TILE.splits > 1:
        sums += tl.arange(0, TILE.rows)[:, None] * total.shape[1] + tl.arange(0, total.shape[1])[None, :]
        tl.store(sums + tl.program_id(0) * total.numel, total)
        last, first = ends_last(ticket, TILE.splits), tl.program_id(0) // TILE.splits * TILE.splits
        if last:
            total = tl.zeros_like(total)
            for split in tl.static_range(TILE.splits):
                total += tl.load(sums + (first + split) * total.numel, cache_modifier=".cg")
    return last, total


@triton.jit
def load_rows(x: Pointer, m: Block, rows: Scalar, WIDTH: tl.constexpr, PADDED: tl.constexpr) -> Block:
    """`[tokens, PADDED]` of a contiguous matrix, with zeros beyond its edges."""
    d = tl.arange(0, PADDED)[None, :]
    return tl.load(x + m[:, None] * WIDTH + d, mask=(m < rows)[:, None] & (d < WIDTH), other=0.0)


@triton.jit
def store_rows(out: Pointer, m: Block, rows: Scalar, WIDTH: tl.constexpr, values: Block) -> None:
    d = tl.arange(0, values.shape[1])[None, :]
    tl.store(out + m[:, None] * WIDTH + d, values, mask=(m < rows)[:, None] & (d < WIDTH))


@triton.jit
def load_units(w1: Pointer, b1: Pointer, w2: Pointer, h: Block, S: Constants) -> tl.tuple:
    """The weights of hidden units `h`: `[units, inputs]`, a float32 bias, and `[outputs, units]`.

    Units past the last are zeros, and every activation maps 0 to 0, so they add nothing.
    """
    d, e = tl.arange(0, S.padded_inputs)[None, :], tl.arange(0, S.padded_outputs)[:, None]
    if (
        max(S.hidden * S.w1_row + S.inputs * S.w1_column, S.outputs * S.w2_row + S.hidden * S.w2_column)
        >= 2**30
    ):
        h, d, e = h.to(tl.int64), d.to(tl.int64), e.to(tl.int64)
    live = tl.full(h.shape, True, tl.int1) if S.hidden % h.shape[0] == 0 else h < S.hidden
    first = tl.load(
        w1 + h[:, None] * S.w1_row + d * S.w1_column, mask=live[:, None] & (d < S.inputs), other=0.0
    )
    second = tl.load(
        w2 + e * S.w2_row + h[None, :] * S.w2_column, mask=live[None, :] & (e < S.outputs), other=0.0
    )
    bias = tl.zeros(h.shape, tl.float32)
    if b1 is not None:
        bias = tl.load(b1 + h * S.b1_step, mask=live, other=0.0).to(tl.float32)
    return first, bias, second
