"""Tile sizes. Hopper's are tuned on an H100; the others are only chosen to fit 64 KiB of shared memory."""

from typing import NamedTuple

from fusewright.runtime.target import Target


class Tile(NamedTuple):
    block_m: int  # queries
    block_n: int  # keys
    num_warps: int
    num_stages: int
    maxnreg: int | None = None


class Tiles(NamedTuple):
    forward: Tile
    dq: Tile
    dkdv: Tile
    use_tma: bool = False


def config(
    head_dim: int, itemsize: int, target: Target, *, plain: bool, per_query_mask: bool, tiny: bool = False
) -> Tiles:
    """`plain` means no mask, softcap or dropout. A `tiny` problem does not use TMA."""
    if target.name != "sm_90":
        return _portable(head_dim * itemsize)
    if itemsize == 4:
        if head_dim <= 64:
            return Tiles(Tile(64, 64, 4, 2), Tile(64, 32, 4, 2), Tile(32, 64, 4, 2))
        if head_dim <= 128 and not per_query_mask:
            return Tiles(Tile(128, 32, 8, 2), Tile(32, 32, 4, 2), Tile(16, 32, 4, 2))
    elif head_dim % 8 == 0 and not tiny:  # TMA needs rows that are a multiple of 16 bytes
        # Two small CTAs per SM beat one large: one's matmuls overlap the other's softmax.
        if head_dim <= 64:
            dkdv = Tile(64, 64, 4, 2, maxnreg=168 if plain else None)
            return Tiles(Tile(64, 64, 4, 3), Tile(64, 64, 4, 3), dkdv, use_tma=True)
        if head_dim <= 128:
            forward = Tile(64, 64, 4, 2 if per_query_mask else 3)
            return Tiles(forward, Tile(64, 64, 4, 2), Tile(64, 64, 4, 2), use_tma=True)
        if plain:
            return Tiles(Tile(128, 64, 8, 2), Tile(128, 32, 8, 3), Tile(64, 64, 8, 2), use_tma=True)
        return Tiles(Tile(64, 64, 4, 2), Tile(64, 32, 4, 2), Tile(32, 64, 8, 2), use_tma=True)
    return _portable(head_dim * itemsize)


def _portable(row_bytes: int) -> Tiles:
    if row_bytes <= 128:
        return Tiles(Tile(64, 64, 4, 2), Tile(64, 64, 4, 2), Tile(32, 64, 4, 2))
    if row_bytes <= 256:
        return Tiles(Tile(64, 64, 4, 2), Tile(64, 32, 4, 2), Tile(32, 64, 4, 1))
    rows = 32 if row_bytes <= 512 else 16
    return Tiles(Tile(rows, 16, 4, 1), Tile(rows, 16, 4, 1), Tile(16, rows, 4, 1))
