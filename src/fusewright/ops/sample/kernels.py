"""One token per row, drawn exactly from the filtered distribution, in two launches and with no sort.

Top-k is a cutoff (see `selection`). Top-p and min-p keep a leading part of the ranking, so they need no
cutoff: draw a token, weigh what ranks ahead of it, and if that shows it to lie outside, draw again from
what is ahead. Each round discards half the weight on average, and the first usually succeeds. Weights
are float32.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from fusewright.ops.common import selection
from fusewright.ops.common.selection import load_keys, load_listed, load_peaks, shortlist, to_floats
from fusewright.runtime.allocation import allocator
from fusewright.runtime.language import Block, Constants, Pointer, Scalar, Strides
from fusewright.runtime.launch import Launch
from fusewright.runtime.layout import RowView
from fusewright.runtime.op import Function


@triton.jit(do_not_specialize=["top_k"])
def sample_kernel(
    logits: Pointer, workspace: Pointer, seeds: Pointer, out: Pointer,
    temperature: Scalar, top_k: Scalar, top_p: Scalar, min_p: Scalar,
    width: Scalar, strides: Strides, CHUNKS: Constants,
) -> None:  # fmt: skip
    number = tl.program_id(0).to(tl.int64)
    row = (logits + number * strides[0], strides[1], width)
    workspace += number * CHUNKS.per_row
    if seeds is None:
        token = first_largest(row, workspace, CHUNKS)
    else:
        token = draw(row, workspace, tl.load(seeds + number), 0, temperature, top_k, top_p, min_p, CHUNKS)
    tl.store(out + number, token)


@triton.jit
def first_largest(row: tl.tuple, workspace: Pointer, CHUNKS: Constants) -> Scalar:
    start = tl.argmax(load_peaks(workspace, row[2], CHUNKS), 0) * CHUNKS.size
    return start + tl.argmax(load_keys(row, start + tl.arange(0, CHUNKS.size), True, False), 0)


@triton.jit
def draw(
    row: tl.tuple, workspace: Pointer, seed: Scalar, step: Scalar,
    temperature: Scalar, top_k: Scalar, top_p: Scalar, min_p: Scalar, CHUNKS: Constants,
) -> Scalar:  # fmt: skip
    """Draw from a surveyed row. Different values of `seed` or `step` give independent draws."""
    width = tl.cast(row[2], tl.int32)
    peaks = load_peaks(workspace, width, CHUNKS)
    top = tl.max(peaks)
    k = tl.where(top_k > 0, tl.minimum(top_k, width), width)
    listed, cutoff, _ = shortlist(row, workspace, peaks, k, False, CHUNKS)

    # The tokens still in play are those that rank ahead of (bar, token).
    bar, token = cutoff, width
    lanes = _weigh_lanes(row, workspace, listed, top, temperature, bar, token, CHUNKS)
    nucleus = top_p * tl.sum(lanes)
    attempt = 0
    drawing = tl.full((), True, tl.int1)
    while drawing:
        # First a lane of the tile, then one of the entries that have passed through that lane.
        bits = tl.philox(seed, step, attempt, 0, 0)
        lane = pick(lanes, tl.uint_to_uniform_float(bits[0]))
        slots = tl.arange(0, CHUNKS.per_row // CHUNKS.per_tile) * CHUNKS.per_tile + lane // CHUNKS.size
        index = tl.load(workspace + slots, mask=slots < listed, other=0) * CHUNKS.size + lane % CHUNKS.size
        keys = load_keys(row, index, slots < listed, False)
        weights = _weigh(keys, index, top, temperature, bar, token)
        chosen = tl.arange(0, slots.shape[0]) == pick(weights, tl.uint_to_uniform_float(bits[1]))
        bar, token = tl.sum(tl.where(chosen, keys, 0)), tl.sum(tl.where(chosen, index, 0))

        drawing = tl.sum(tl.where(chosen, weights, 0.0)) < min_p
        if drawing | (top_p < 1):
            lanes = _weigh_lanes(row, workspace, listed, top, temperature, bar, token, CHUNKS)
            ahead = tl.sum(lanes)
            drawing = (drawing | ((top_p < 1) & (ahead >= nucleus))) & (ahead > 0)
        attempt += 1
    return token


@triton.jit
def pick(weights: Block, uniform: Scalar) -> Scalar:
    """An index drawn in proportion to `weights`. Never one of weight 0, even for a draw of 0 or 1."""
    index = tl.arange(0, weights.shape[0])
    last = tl.max(tl.where(weights > 0, index, 0))
    reached = (weights > 0) & (tl.cumsum(weights) > uniform * tl.sum(weights))
    return tl.min(tl.where(reached, index, last))


@triton.jit
def _weigh(keys: Block, index: Block, top: Scalar, temperature: Scalar, bar: Scalar, token: Scalar) -> Block:
    # Comparing with the top first keeps infinite logits from giving inf - inf.
    weights = tl.where(keys == top, 1.0, tl.exp((to_floats(keys) - to_floats(top)) * (1 / temperature)))
    return tl.where((keys > bar) | ((keys == bar) & (index < token)), weights, 0.0)


@triton.jit
def _weigh_lanes(
    row: tl.tuple, workspace: Pointer, listed: Scalar, top: Scalar, temperature: Scalar,
    bar: Scalar, token: Scalar, CHUNKS: Constants,
) -> Block:  # fmt: skip
    """The weights in play, summed over tiles but not within one."""
    lanes = tl.zeros((CHUNKS.per_tile, CHUNKS.size), tl.float32)
    for start in range(0, listed, CHUNKS.per_tile):
        keys, index = load_listed(row, workspace, listed, start, False, CHUNKS)
        lanes += _weigh(keys, index, top, temperature, bar, token)
    return tl.reshape(lanes, (CHUNKS.per_tile * CHUNKS.size,))


def plan(
    logits: Tensor, _: Tensor | None, temperature: float, top_k: int, top_p: float, min_p: float
) -> Function:
    rows, device = RowView(logits), logits.device
    chunks = selection.config(rows.width)
    survey = selection.survey(rows, device, nan_first=False)
    filters = {"temperature": temperature, "top_k": top_k, "top_p": top_p, "min_p": min_p}
    launch = Launch(
        sample_kernel,
        (rows.count,),
        device,
        **filters,
        width=rows.width,
        strides=rows.strides,
        **chunks.options(),
    )
    new_workspace = chunks.workspace(rows.count, device)
    new_out = allocator(rows.leading, torch.int64, device)

    def run(logits: Tensor, seeds: Tensor | None, *_: float) -> Tensor:
        logits, workspace = rows(logits), new_workspace()
        survey(logits, workspace)
        out = new_out()
        launch(logits, workspace, seeds, out)
        return out

    return run
