"""Tile sizes. Those for Hopper are measured on an H100; the others only fit 64 KiB of shared memory."""

from typing import NamedTuple

from fusewright.runtime.target import Target


class Tile(NamedTuple):
    own: int
    tile: int
    warps: int
    stages: int
    registers: int | None = None  # a limit per thread


class Tiles(NamedTuple):
    forward: Tile
    queries: Tile
    keys: Tile
    described: bool = False


def config(
    channels: int, itemsize: int, target: Target, *, plain: bool, mask_rows: bool, tiny: bool = False
) -> Tiles:
    """`plain` is without a mask, a cap or dropout. A `tiny` pass does without descriptors."""
    if target.name != "sm_90":
        return _portable(channels * itemsize)
    if itemsize == 4:
        if channels <= 64:
            return Tiles(Tile(64, 64, 4, 2), Tile(64, 32, 4, 2), Tile(64, 32, 4, 2))
        if channels <= 128 and not mask_rows:
            return Tiles(Tile(128, 32, 8, 2), Tile(32, 32, 4, 2), Tile(32, 16, 4, 2))
    elif channels % 8 == 0 and not tiny:  # descriptors need rows of whole 16-byte vectors
        # Two small blocks on a multiprocessor beat one large: one's products fill the other's softmax.
        if channels <= 64:
            return Tiles(
                Tile(64, 64, 4, 3), Tile(64, 64, 4, 3), Tile(64, 64, 4, 2, 168 if plain else None), True
            )
        if channels <= 128:
            return Tiles(Tile(64, 64, 4, 2 if mask_rows else 3), Tile(64, 64, 4, 2), Tile(64, 64, 4, 2), True)
        if plain:
            return Tiles(Tile(128, 64, 8, 2), Tile(128, 32, 8, 3), Tile(64, 64, 8, 2), True)
        return Tiles(Tile(64, 64, 4, 2), Tile(64, 32, 4, 2), Tile(64, 32, 8, 2), True)
    return _portable(channels * itemsize)


def _portable(row_bytes: int) -> Tiles:
    if row_bytes <= 128:
        return Tiles(Tile(64, 64, 4, 2), Tile(64, 64, 4, 2), Tile(64, 32, 4, 2))
    if row_bytes <= 256:
        return Tiles(Tile(64, 64, 4, 2), Tile(64, 32, 4, 2), Tile(64, 32, 4, 1))
    tile = Tile(32 if row_bytes <= 512 else 16, 16, 4, 1)
    return Tiles(tile, tile, tile)
