"""A ring of tiles in shared memory, which one warp fills by TMA and several warpgroups read.

A ring is `(tiles, full, free)`, with two barriers for each stage. A stage of a split weight has two tiles.
`step` counts the stages that have passed, on either side.
"""

from typing import TypeAlias

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, mbarrier, tma

from fusewright.runtime.language import Scalar

Descriptor: TypeAlias = tma.tensor_descriptor
Buffer: TypeAlias = gl.shared_memory_descriptor
# Triton 3.6 has only the long names, and 3.9 only the short ones.
tma_load = getattr(tma, "async_load", None) or tma.async_copy_global_to_shared
tma_store = getattr(tma, "async_store", None) or tma.async_copy_shared_to_global


@gluon.jit
def new_barriers(COUNT: gl.constexpr, ARRIVALS: gl.constexpr) -> Buffer:
    barriers = gl.allocate_shared_memory(gl.int64, [COUNT, 1], mbarrier.MBarrierLayout())
    for i in gl.static_range(COUNT):
        mbarrier.init(barriers.index(i), ARRIVALS)
    fence_async_shared()
    return barriers


@gluon.jit
def new_ring(
    source: Descriptor, STAGES: gl.constexpr, TERMS: gl.constexpr, READERS: gl.constexpr
) -> gl.tuple:
    tiles = gl.allocate_shared_memory(
        source.dtype, [STAGES * TERMS, source.block_shape[0], source.block_shape[1]], source.layout
    )
    return tiles, new_barriers(STAGES, 1), new_barriers(STAGES, READERS)


@gluon.jit
def fill(ring: gl.tuple, step: Scalar, source: Descriptor, row: Scalar, col: Scalar) -> None:
    """Wait until the stage is free, and start to load it. Its terms lie side by side in `source`."""
    tiles, full, free = ring
    TERMS: gl.constexpr = tiles.shape[0] // full.shape[0]
    stage, phase = _position(ring, step)
    mbarrier.wait(free.index(stage), phase ^ 1)
    mbarrier.expect(full.index(stage), TERMS * source.block_type.nbytes)
    for term in gl.static_range(TERMS):
        tile = tiles.index(stage * TERMS + term)
        tma_load(source, [row, col + term * tiles.shape[2]], full.index(stage), tile)


@gluon.jit
def acquire(ring: gl.tuple, step: Scalar) -> gl.tuple:
    """Wait until the stage is full, and return its first tile and its last."""
    tiles, full, _ = ring
    TERMS: gl.constexpr = tiles.shape[0] // full.shape[0]
    stage, phase = _position(ring, step)
    mbarrier.wait(full.index(stage), phase)
    return tiles.index(stage * TERMS), tiles.index(stage * TERMS + TERMS - 1)


@gluon.jit
def release(ring: gl.tuple, step: Scalar) -> None:
    stage, _ = _position(ring, step)
    mbarrier.arrive(ring[2].index(stage))


@gluon.jit
def _position(ring: gl.tuple, step: Scalar) -> gl.tuple:
    STAGES: gl.constexpr = ring[1].shape[0]
    step = gl.to_tensor(step).to(gl.uint32)
    return (step % STAGES).to(gl.int32), (step // STAGES & 1).to(gl.int32)
