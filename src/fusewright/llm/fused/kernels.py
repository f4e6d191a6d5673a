"""The two ends of a decode step, and the plain projections.

The step takes each row's token and position from the device and leaves the next ones there, so steps
can be queued without the host knowing a single token. A vacant row has position -1.
"""

import triton
import triton.language as tl
from torch import Tensor

from fusewright.ops.common.projection import Tile, linear_tile, pdl_prologue, tile_position
from fusewright.ops.common.selection import chunk_columns, to_keys
from fusewright.ops.sample.kernels import greedy_token, sample_token
from fusewright.runtime.language import (
    Constants,
    Pointer,
    Scalar,
    block_indices,
    pdl_launch_dependents,
    pdl_wait,
)
from fusewright.runtime.launch import Launch


@triton.jit
def embed_kernel(
    tokens: Pointer, positions: Pointer, embedding: Pointer, frequencies: Pointer, x: Pointer, waves: Pointer,
    amplitude: Scalar, WIDTH: tl.constexpr, D: tl.constexpr, BLOCK: tl.constexpr, USE_PDL: tl.constexpr,
) -> None:  # fmt: skip
    """Look up each row's token, and work out the cos and sin that all layers will rotate by.

    This is launched the ordinary way, so the whole step comes after everything queued before it.
    """
    pdl_launch_dependents(USE_PDL)
    block, row = tl.program_id(0), tl.program_id(1)
    n = block_indices(block, BLOCK)
    token, position = tl.load(tokens + row), tl.load(positions + row)
    frequency = tl.load(frequencies + n, mask=n < D, other=0.0)
    if embedding is not None:  # a quantised one has been looked up already
        values = tl.load(embedding + token * WIDTH + n, mask=n < WIDTH)
        tl.store(x + row * WIDTH + n, values, mask=n < WIDTH)
    angle = position.to(tl.float32) * frequency
    tl.store(waves + 2 * row * D + n, tl.cos(angle) * amplitude, mask=n < D)
    tl.store(waves + (2 * row + 1) * D + n, tl.sin(angle) * amplitude, mask=n < D)


@triton.jit(do_not_specialize=["rows"])
def linear_kernel(
    x: Pointer, norm: Pointer, w: Pointer, bias: Pointer, residual: Pointer, out: Pointer,
    rows: Scalar, outputs: Scalar, eps: Scalar, WIDTH: tl.constexpr, TILE: Constants,
) -> None:  # fmt: skip
    """out = rms_norm(x) @ w.T + bias + residual, for contiguous tensors."""
    pdl_prologue(TILE)
    m, n, steps = 0, tl.program_id(0), (WIDTH, 1)
    if TILE.block_m > 16:
        m, n = tile_position(rows, tl.cdiv(outputs, TILE.block_n), TILE)
    linear_tile(x, norm, w, bias, residual, out, m, n, rows, outputs, steps, steps, eps, WIDTH, TILE)


def linear_launcher(rows: int, weight: Tensor, eps: float, tile: Tile) -> Launch:
    """A tile of up to 16 rows must hold them all."""
    outputs, width = weight.shape
    sizes = {"rows": rows, "outputs": outputs, "WIDTH": width, "eps": eps}
    return Launch(
        linear_kernel, (tile.num_programs(rows, outputs),), weight.device, **sizes, **tile.options()
    )


@triton.jit
def penalise_kernel(
    logits: Pointer, seen: Pointer, settings: Pointer, workspace: Pointer, vocabulary: Scalar,
    CHUNKS: Constants, USE_PDL: tl.constexpr,
) -> None:  # fmt: skip
    """Apply the repetition penalty in place, and survey the result for the sampler."""
    pdl_launch_dependents(USE_PDL)
    row, chunks = tl.program_id(0), block_indices(tl.program_id(1), CHUNKS.per_program)
    index = chunk_columns(chunks, CHUNKS)
    inside, place = index < vocabulary, row * vocabulary + index
    penalty = tl.load(settings + 4 * row + 3)
    repeated = tl.load(seen + place, mask=inside, other=0) != 0
    pdl_wait(USE_PDL)
    scores = tl.load(logits + place, mask=inside, other=float("-inf"))
    scores = tl.where(repeated, tl.where(scores < 0, scores * penalty, scores / penalty), scores)
    tl.store(logits + place, scores, mask=repeated)
    tl.store(workspace + row * CHUNKS.per_row + chunks, tl.max(to_keys(scores, False), 1))


@triton.jit
def next_token_kernel(
    logits: Pointer, workspace: Pointer, state: Pointer, settings: Pointer, seen: Pointer, outbox: Pointer,
    vocabulary: Scalar, ROWS: tl.constexpr, OUTBOX: tl.constexpr, CHUNKS: Constants, USE_PDL: tl.constexpr,
) -> None:  # fmt: skip
    """Choose each row's token, post it to the host, and move the row on by one position."""
    row = tl.program_id(0)
    state += row
    position, seed, top_k = tl.load(state + ROWS), tl.load(state + 2 * ROWS), tl.load(state + 3 * ROWS)
    settings += 4 * row
    temperature, top_p, min_p = tl.load(settings), tl.load(settings + 1), tl.load(settings + 2)
    pdl_wait(USE_PDL)
    if position < 0:
        return
    scores = (logits + row * vocabulary, 1, vocabulary)
    workspace += row * CHUNKS.per_row
    if temperature == 0:
        token = greedy_token(scores, workspace, CHUNKS)
    else:
        step = position.to(tl.int32)
        token = sample_token(
            scores, workspace, seed, step, temperature, top_k.to(tl.int32), top_p, min_p, CHUNKS
        )
    tl.debug_barrier()  # every thread has read the old position
    tl.store(state, token)
    tl.store(state + ROWS, position + 1)
    tl.store(seen + row * vocabulary + token, 1)
    tl.store(outbox + row * OUTBOX + position % OUTBOX, token)
