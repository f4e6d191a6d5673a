"""From the MLP's gradient to those of gate and up, and the activation again, in one launch.

The activation's gradient, grad @ w_down, never reaches memory, which spares two of seven passes over
tensors of the hidden layer's size. It is summed in float32, and rounded as cuBLAS would round it.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from fusewright.ops.common.projection import in_bands
from fusewright.ops.swiglu.kernels import through_swiglu
from fusewright.ops.swiglu_mlp.reference import ThroughActivation
from fusewright.runtime.allocation import allocator
from fusewright.runtime.descriptors import tma_descriptor
from fusewright.runtime.language import Block, Constants, Pointer, Scalar, block_indices, dot, spin_wait
from fusewright.runtime.launch import Launch
from fusewright.runtime.layout import cdiv
from fusewright.runtime.target import Target, target_of


class Tile(NamedTuple):
    """What a block does of the product at a time."""

    rows: int
    units: int  # of the hidden layer
    depth: int  # terms per step
    parts: int  # in which it is finished, so that gate and up fit in registers beside it
    warps: int
    stages: int
    described: bool = False  # the factors come through tensor descriptors, and a block takes many tiles
    stagger: int = 0  # cycles between the starts of two blocks

    def tiles(self, rows: int, hidden: int) -> int:
        return cdiv(rows, self.rows) * cdiv(hidden, self.units)


NARROW = Tile(64, 64, 32, parts=1, warps=4, stages=2)
WIDE = Tile(128, 256, 64, parts=4, warps=8, stages=4, described=True)


def config(rows: int, width: int, hidden: int, itemsize: int, target: Target) -> Tile | None:
    """None where cuBLAS and the SwiGLU kernel are quicker, by measurements on an H100."""
    if itemsize != 2 or width % 8 or hidden % 8 or hidden > 2**20:  # offsets within a tile must fit 32 bits
        return None
    if width <= 128:
        return NARROW
    waves = WIDE.tiles(rows, hidden) / target.num_sms  # a multiprocessor holds one tile at a time
    fills_the_card = waves > 2 and waves >= 0.85 * math.ceil(waves)
    if target.name != "sm_90" or width > 4096 or hidden % WIDE.units or not fills_the_card:
        return None
    return WIDE._replace(stagger=30_000 // target.num_sms) if waves >= 12 else WIDE


@triton.jit(do_not_specialize=["rows"])
def swiglu_mlp_backward_kernel(
    grad: Pointer, w_down: Pointer, gate: Pointer, up: Pointer, grad_gate: Pointer, grad_up: Pointer,
    activation: Pointer, rows: Scalar, WIDTH: tl.constexpr, HIDDEN: tl.constexpr, RAGGED: tl.constexpr,
    TILE: Constants,
) -> None:  # fmt: skip
    """All are contiguous. `activation` may be None."""
    if TILE.stagger:  # in step, the blocks would all multiply, and then all wait for memory
        spin_wait(tl.program_id(0) * TILE.stagger)
    down, across = tl.cdiv(rows, TILE.rows), tl.cdiv(HIDDEN, TILE.units)
    for tile in tl.range(tl.program_id(0), down * across, tl.num_programs(0), flatten=TILE.described):
        row_block, unit_block = in_bands(tl.cast(tile, tl.int32), down, across, 16)
        product = _product(grad, w_down, row_block, unit_block, rows, WIDTH, HIDDEN, TILE)
        top, left = row_block.to(tl.int64) * TILE.rows, unit_block * TILE.units
        height = tl.minimum(rows - top, TILE.rows).to(tl.int32)
        breadth = HIDDEN - left if RAGGED else TILE.units  # a constant saves registers
        parts, corner = _split(product.to(gate.dtype.element_ty), TILE.parts), top * HIDDEN + left
        _finish(parts, gate, up, grad_gate, grad_up, activation, corner, height, breadth, HIDDEN)


@triton.jit
def _finish(
    parts: tl.tuple, gate: Pointer, up: Pointer, grad_gate: Pointer, grad_up: Pointer, activation: Pointer,
    corner: Scalar, height: Scalar, breadth: Scalar, HIDDEN: tl.constexpr,
) -> None:  # fmt: skip
    """Take a tile of the activation's gradient through SwiGLU, and store the results."""
    PART: tl.constexpr = parts[0].shape[1]
    m, n = tl.arange(0, parts[0].shape[0])[:, None], tl.arange(0, PART)[None, :]
    first, live = corner + (m * HIDDEN + n), m < height
    loaded = _load(gate, up, first, live & (n < breadth))
    for i in tl.static_range(len(parts)):
        g, u = loaded
        place, inside = first + i * PART, live & (n < breadth - i * PART)
        if i + 1 < len(parts):  # before this part's stores, which the loads could not overtake
            loaded = _load(gate, up, place + PART, live & (n < breadth - (i + 1) * PART))
        for_gate, for_up, again = through_swiglu(parts[i].to(tl.float32), g.to(tl.float32), u.to(tl.float32))
        tl.store(grad_gate + place, for_gate, mask=inside)
        tl.store(grad_up + place, for_up, mask=inside)
        if activation is not None:
            tl.store(activation + place, again, mask=inside)


@triton.jit
def _product(
    grad: Pointer, w_down: Pointer, row_block: Scalar, unit_block: Scalar, rows: Scalar, WIDTH: tl.constexpr,
    HIDDEN: tl.constexpr, TILE: Constants,
) -> Block:  # fmt: skip
    m, n = block_indices(row_block, TILE.rows)[:, None], block_indices(unit_block, TILE.units)[None, :]
    total = tl.zeros((TILE.rows, TILE.units), tl.float32)
    for start in range(0, WIDTH, TILE.depth):
        if TILE.described:
            a, b = grad.load([row_block * TILE.rows, start]), w_down.load([start, unit_block * TILE.units])
        else:
            k = start + tl.arange(0, TILE.depth)
            a = tl.load(grad + m * WIDTH + k[None, :], mask=(m < rows) & (k[None, :] < WIDTH), other=0.0)
            b = tl.load(w_down + k[:, None] * HIDDEN + n, mask=(k[:, None] < WIDTH) & (n < HIDDEN), other=0.0)
        total = dot(a, b, total)
    return total


@triton.jit
def _split(x: Block, PARTS: tl.constexpr) -> tl.tuple:
    """Into runs of columns."""
    if PARTS == 1:
        return (x,)
    else:
        first, second = tl.split(tl.permute(tl.reshape(x, (x.shape[0], 2, x.shape[1] // 2)), (0, 2, 1)))
        return _split(first, PARTS // 2) + _split(second, PARTS // 2)


@triton.jit
def _load(gate: Pointer, up: Pointer, place: Block, inside: Block) -> tl.tuple:
    """They are read once, so they should not push the factors out of L2."""
    g = tl.load(gate + place, mask=inside, eviction_policy="evict_first")
    return g, tl.load(up + place, mask=inside, eviction_policy="evict_first")


def plan(
    gate: Tensor, w_down: Tensor, for_down: bool, tile: Tile, otherwise: ThroughActivation
) -> ThroughActivation:
    """`otherwise` takes factors whose addresses no descriptor can have."""
    rows, (width, hidden) = len(gate), w_down.shape
    described, blocks = {}, tile.tiles(rows, hidden)
    if tile.described:
        blocks = min(blocks, target_of(gate.device).num_sms)
        described[0] = tma_descriptor((rows, width), (width, 1), (tile.rows, tile.depth))
        described[1] = tma_descriptor((width, hidden), (hidden, 1), (tile.depth, tile.units))
    launch = Launch(
        swiglu_mlp_backward_kernel,
        (blocks,),
        gate.device,
        described,
        rows=rows,
        WIDTH=width,
        HIDDEN=hidden,
        RAGGED=hidden % tile.units != 0,
        TILE=tile,
        num_warps=tile.warps,
        num_stages=tile.stages,
    )
    new = allocator(gate.shape, gate.dtype, gate.device)

    def run(grad: Tensor, w_down: Tensor, gate: Tensor, up: Tensor) -> Sequence[Any]:
        grad, w_down = grad.contiguous(), w_down.contiguous()
        if described and (grad.data_ptr() | w_down.data_ptr()) % 16:
            return otherwise(grad, w_down, gate, up)
        found = new(), new(), new() if for_down else None
        launch(grad, w_down, gate, up, *found)
        return found

    return run
