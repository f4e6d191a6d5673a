"""A layer's weights as a split block.

The forward pass splits them as it goes, so as to be one launch. The backward pass uses each matrix twice
for every tile of points, and its code must fit the instruction cache, so a launch before it splits them
all. `ready` is then that launch's results, the halves and their scales, and otherwise None.
"""

import triton
import triton.language as tl

from fusewright.ops.fourier_derivatives.halves import largest, split
from fusewright.runtime.language import Block, Constants, Pointer, Scalar


@triton.jit
def first_layer_tile(piece: Scalar, S: Constants, TILE: Constants) -> tl.tuple:
    """Offsets and a mask. Pieces 2k and 2k + 1 weigh the sines and the cosines of frequency tile k."""
    unit = tl.arange(0, S.padded)[:, None]
    f = tl.arange(0, TILE.frequencies)[None, :] + piece // 2 * TILE.frequencies
    return (unit * 2 + piece % 2) * S.frequencies + f, (unit < S.width) & (f < S.frequencies)


@triton.jit
def hidden_layer_tile(i: Scalar, S: Constants) -> tl.tuple:
    unit = tl.arange(0, S.padded)
    place = (unit[:, None] + i * S.width) * S.width + unit[None, :]
    return place, (unit[:, None] < S.width) & (unit[None, :] < S.width)


@triton.jit
def first_matrix(weight: Pointer, ready: tl.tuple, piece: Scalar, S: Constants, TILE: Constants) -> tl.tuple:
    if ready is None:
        place, inside = first_layer_tile(piece, S, TILE)
        return _split_matrix(weight + place, inside)
    else:
        return _load_ready(ready, piece + (S.depth - 1), TILE.frequencies, S, TILE)


@triton.jit
def hidden_matrix(weight: Pointer, ready: tl.tuple, i: Scalar, S: Constants, TILE: Constants) -> tl.tuple:
    if ready is None:
        place, inside = hidden_layer_tile(i, S)
        return _split_matrix(weight + place, inside)
    else:
        return _load_ready(ready, i, S.padded, S, TILE)


@triton.jit
def split_weights_kernel(
    first: Pointer, hidden: Pointer, ready: tl.tuple, S: Constants, TILE: Constants
) -> None:
    """A block fills one slot: those of the hidden layers come first, and then the first layer's pieces."""
    slot = tl.program_id(0)
    if slot < S.depth - 1:
        _store_ready(ready, slot, hidden_matrix(hidden, None, slot, S, TILE), S, TILE)
    else:
        _store_ready(ready, slot, first_matrix(first, None, slot - (S.depth - 1), S, TILE), S, TILE)


@triton.jit
def _split_matrix(place: Pointer, inside: Block) -> tl.tuple:
    matrix = tl.load(place, mask=inside, other=0.0).to(tl.float32)
    return split(matrix, largest(matrix))


@triton.jit
def _slot(halves: Pointer, slot: Scalar, COLUMNS: tl.constexpr, S: Constants, TILE: Constants) -> tl.tuple:
    SIZE: tl.constexpr = S.padded * max(S.padded, TILE.frequencies)
    high = (
        halves
        + slot * (2 * SIZE)
        + tl.arange(0, S.padded)[:, None] * COLUMNS
        + tl.arange(0, COLUMNS)[None, :]
    )
    return high, high + SIZE


@triton.jit
def _load_ready(
    ready: tl.tuple, slot: Scalar, COLUMNS: tl.constexpr, S: Constants, TILE: Constants
) -> tl.tuple:
    high, low = _slot(ready[0], slot, COLUMNS, S, TILE)
    return tl.load(high), tl.load(low), tl.load(ready[1] + slot)


@triton.jit
def _store_ready(ready: tl.tuple, slot: Scalar, matrix: tl.tuple, S: Constants, TILE: Constants) -> None:
    high, low = _slot(ready[0], slot, matrix[0].shape[1], S, TILE)
    tl.store(high, matrix[0])
    tl.store(low, matrix[1])
    tl.store(ready[1] + slot, matrix[2])
