"""One token per row, sampled exactly from the filtered distribution, in two launches and with no sort.

Top-k is a threshold (see `selection`). Top-p and min-p keep a prefix of the ranking, so they use rejection
sampling: draw a token, sum the weight that ranks above it, and if that shows it to be filtered out, make it
the pivot and draw again from the tokens above. Each round discards half the weight on average, and the first
usually accepts. Weights are unnormalised float32 probabilities, of which the largest is 1.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from fusewright.ops.common import selection
from fusewright.ops.common.selection import (
    NEG_INF_KEY,
    PAD_KEY,
    find_threshold,
    load_candidates,
    load_chunk_max,
    load_keys,
    to_floats,
)
from fusewright.runtime.allocation import allocator
from fusewright.runtime.language import Block, Constants, Pointer, Scalar, Strides
from fusewright.runtime.launch import Launch
from fusewright.runtime.layout import RowView
from fusewright.runtime.op import Function


@triton.jit(do_not_specialize=["top_k"])
def sample_kernel(
    logits: Pointer, workspace: Pointer, seeds: Pointer, out: Pointer,
    temperature: Scalar, top_k: Scalar, top_p: Scalar, min_p: Scalar,
    vocab_size: Scalar, strides: Strides, CHUNKS: Constants,
) -> None:  # fmt: skip
    row_id = tl.program_id(0).to(tl.int64)
    row = (logits + row_id * strides[0], strides[1], vocab_size)
    workspace += row_id * CHUNKS.per_row
    if seeds is None:
        token = greedy_token(row, workspace, CHUNKS)
    else:
        seed = tl.load(seeds + row_id)
        token = sample_token(row, workspace, seed, 0, temperature, top_k, top_p, min_p, CHUNKS)
    tl.store(out + row_id, token)


@triton.jit
def greedy_token(row: tl.tuple, workspace: Pointer, CHUNKS: Constants) -> Scalar:
    """The first argmax of a row whose chunk maxima are in `workspace`."""
    _, _, vocab_size = row
    start = tl.argmax(load_chunk_max(workspace, vocab_size, CHUNKS), 0) * CHUNKS.size
    return start + tl.argmax(load_keys(row, start + tl.arange(0, CHUNKS.size), True, False), 0)


@triton.jit
def sample_token(
    row: tl.tuple, workspace: Pointer, seed: Scalar, step: Scalar,
    temperature: Scalar, top_k: Scalar, top_p: Scalar, min_p: Scalar, CHUNKS: Constants,
) -> Scalar:  # fmt: skip
    """Sample a row whose chunk maxima are in `workspace`. Each `(seed, step)` gives an independent draw."""
    _, _, n_cols = row
    vocab_size = tl.cast(n_cols, tl.int32)
    chunk_max = load_chunk_max(workspace, vocab_size, CHUNKS)
    max_key = tl.max(chunk_max)
    # A mask may leave fewer than k tokens. All the others would then tie with the k-th, and be searched.
    chunk_max = tl.where((chunk_max == NEG_INF_KEY) & (max_key > NEG_INF_KEY), PAD_KEY, chunk_max)
    k = tl.where(top_k > 0, tl.minimum(top_k, vocab_size), vocab_size)
    num_chunks, threshold, _ = find_threshold(row, workspace, chunk_max, k, False, CHUNKS)

    # Only tokens that rank above the pivot, (pivot_key, token), can still be drawn.
    pivot_key, token = threshold, vocab_size
    lane_sums = _lane_sums(row, workspace, num_chunks, max_key, temperature, pivot_key, token, CHUNKS)
    top_p_mass = top_p * tl.sum(lane_sums)
    attempt = 0
    rejected = tl.full((), True, tl.int1)
    while rejected:
        # Sample a lane (a position within a tile), and then one of that lane's entries across the tiles.
        bits = tl.philox(seed, step, attempt, 0, 0)
        lane = multinomial(lane_sums, tl.uint_to_uniform_float(bits[0]))
        slots = tl.arange(0, CHUNKS.per_row // CHUNKS.per_tile) * CHUNKS.per_tile + lane // CHUNKS.size
        index = (
            tl.load(workspace + slots, mask=slots < num_chunks, other=0) * CHUNKS.size + lane % CHUNKS.size
        )
        keys = load_keys(row, index, slots < num_chunks, False)
        weights = _weights(keys, index, max_key, temperature, pivot_key, token)
        chosen = tl.arange(0, slots.shape[0]) == multinomial(weights, tl.uint_to_uniform_float(bits[1]))
        pivot_key, token = tl.sum(tl.where(chosen, keys, 0)), tl.sum(tl.where(chosen, index, 0))

        rejected = tl.sum(tl.where(chosen, weights, 0.0)) < min_p
        if rejected | (top_p < 1):
            lane_sums = _lane_sums(row, workspace, num_chunks, max_key, temperature, pivot_key, token, CHUNKS)
            mass_above = tl.sum(lane_sums)
            rejected = (rejected | ((top_p < 1) & (mass_above >= top_p_mass))) & (mass_above > 0)
        attempt += 1
    return token


@triton.jit
def multinomial(weights: Block, uniform: Scalar) -> Scalar:
    """An index sampled in proportion to `weights`. Never one of weight 0, even if `uniform` is 0 or 1."""
    index = tl.arange(0, weights.shape[0])
    last = tl.max(tl.where(weights > 0, index, 0))
    reached = (weights > 0) & (tl.cumsum(weights) > uniform * tl.sum(weights))
    return tl.min(tl.where(reached, index, last))


@triton.jit
def _weights(
    keys: Block, index: Block, max_key: Scalar, temperature: Scalar, pivot_key: Scalar, pivot_index: Scalar
) -> Block:
    """The weight of each token that ranks above the pivot, and 0 for the others."""
    # Comparing with the maximum first keeps infinite logits from giving inf - inf.
    weights = tl.where(
        keys == max_key, 1.0, tl.exp((to_floats(keys) - to_floats(max_key)) * (1 / temperature))
    )
    return tl.where((keys > pivot_key) | ((keys == pivot_key) & (index < pivot_index)), weights, 0.0)


@triton.jit
def _lane_sums(
    row: tl.tuple, workspace: Pointer, num_chunks: Scalar, max_key: Scalar, temperature: Scalar,
    pivot_key: Scalar, pivot_index: Scalar, CHUNKS: Constants,
) -> Block:  # fmt: skip
    """The weights above the pivot, summed across tiles but not within one."""
    acc = tl.zeros((CHUNKS.per_tile, CHUNKS.size), tl.float32)
    for start in range(0, num_chunks, CHUNKS.per_tile):
        keys, index = load_candidates(row, workspace, num_chunks, start, False, CHUNKS)
        acc += _weights(keys, index, max_key, temperature, pivot_key, pivot_index)
    return tl.reshape(acc, (CHUNKS.per_tile * CHUNKS.size,))


def plan(
    logits: Tensor, seeds: Tensor | None, temperature: float, top_k: int, top_p: float, min_p: float
) -> Function:
    rows, device = RowView(logits), logits.device
    chunks = selection.config(rows.width)
    chunk_max = selection.chunk_max_launcher(rows, device, nan_largest=False)
    filters = {"temperature": temperature, "top_k": top_k, "top_p": top_p, "min_p": min_p}
    launch = Launch(
        sample_kernel,
        (rows.count,),
        device,
        **filters,
        vocab_size=rows.width,
        strides=rows.strides,
        **chunks.options(),
    )
    new_workspace = chunks.workspace(rows.count, device)
    new_out = allocator(rows.leading, torch.int64, device)

    def run(logits: Tensor, seeds: Tensor | None, *filters: float) -> Tensor:
        logits, workspace = rows(logits), new_workspace()
        chunk_max(logits, workspace)
        out = new_out()
        launch(logits, workspace, seeds, out)
        return out

    return run
