"""The end of a decode step: bias, penalties and masks, the draw, log-probabilities, and each row's advance.

The step leaves its tokens and positions on the device, so that steps can be queued before the host knows a
single token. It also writes its results straight into pinned memory, so no copy stands between two steps. The
model's own logits are never overwritten.
"""

from collections.abc import Sequence

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor

from fusewright.llm.backends.cuda.buffers import Buffers
from fusewright.llm.backends.cuda.row_table import (
    ADJUSTMENTS,
    COUNT,
    DRAW_AHEAD,
    FREQUENCY_PENALTY,
    MASK,
    MIN_P,
    NUM_LOGPROBS,
    OFFSET,
    POSITION,
    PRESENCE_PENALTY,
    REPETITION_PENALTY,
    SEED,
    STEP,
    TEMPERATURE,
    TOKEN,
    TOP_K,
    TOP_P,
    Rows,
    as_pointer,
    load_float,
)
from fusewright.llm.engine import request
from fusewright.llm.engine.request import Logprobs
from fusewright.llm.engine.runner import StepOutput
from fusewright.ops.common import selection
from fusewright.ops.common.selection import (
    PAD_KEY,
    chunk_columns,
    load_chunk_max,
    load_keys,
    to_floats,
    to_keys,
)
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

RING_SIZE = tl.constexpr(8)  # steps whose results the host may leave unread
# A row's result is its token, that token's log-probability, and (id, log-probability) for each of the top.
RESULT_WORDS = tl.constexpr(2 + 2 * request.MAX_TOP_LOGPROBS)
INVALID_TOKEN = tl.constexpr(request.INVALID_TOKEN)
INFINITY_KEY = tl.constexpr(0x7F800000)


def new_ring(max_batch: int, device: torch.device) -> Tensor:
    shape = (max_batch, RING_SIZE.value, RESULT_WORDS.value)
    return torch.zeros(shape, dtype=torch.int32, device="cpu", pin_memory=device.type == "cuda")


def read_results(ring: np.ndarray, step: int, num_logprobs: Sequence[int | None]) -> StepOutput:
    """Of a step that has ended."""
    words, logprobs = ring[: len(num_logprobs), step % RING_SIZE.value], {}
    for row, count in enumerate(num_logprobs):
        if count is not None:
            ids, values = (
                words[row, 2 : 2 + 2 * count : 2].tolist(),
                words[row, 1 : 2 + 2 * count : 2].view(np.float32).tolist(),
            )
            logprobs[row] = Logprobs(values[0], dict(zip(ids, values[1:], strict=True)))
    return StepOutput(words[:, 0].tolist(), logprobs)


def sample(logits: Tensor, rows: Rows, ring: Tensor, buffers: Buffers, use_pdl: bool) -> None:
    (num_rows, vocab_size), device = logits.shape, logits.device
    chunks = selection.config(vocab_size)
    # The chunk maxima of the adjusted logits and of the model's own, and each program's logsumexp.
    maxima, raw_maxima = (
        buffers.get(name, chunks.per_row, dtype=torch.int32) for name in ("maxima", "raw_maxima")
    )
    partial_lse = buffers.get("logits_lse", chunks.per_row // chunks.per_program, dtype=torch.float32)
    adjusted = buffers.get("adjusted_logits", vocab_size, dtype=torch.float32)
    common = {"row_stride": rows.stride, "vocab_size": vocab_size, "USE_PDL": use_pdl, "launch_pdl": use_pdl}
    grid = (num_rows, chunks.programs_per_row(vocab_size))
    scan = Launch(scan_logits_kernel, grid, device, CHUNKS=chunks, **common)
    scan(logits, adjusted, rows.table, rows.masks, maxima, raw_maxima, partial_lse)
    draw = Launch(next_token_kernel, (num_rows,), device, **common, **chunks.options())
    draw(logits, adjusted, rows.table, maxima, raw_maxima, partial_lse, rows.tokens, ring)


@triton.jit(do_not_specialize=["row_stride"])
def scan_logits_kernel(
    logits: Pointer, adjusted: Pointer, table: Pointer, masks: Pointer, maxima: Pointer, raw_maxima: Pointer,
    partial_lse: Pointer, row_stride: Scalar, vocab_size: Scalar, CHUNKS: Constants, USE_PDL: tl.constexpr,
) -> None:  # fmt: skip
    """The one pass over all logits. It applies bias, penalties and mask, and stores each chunk's maximum."""
    pdl_launch_dependents(USE_PDL)
    index, chunks = tl.program_id(0).to(tl.int64), block_indices(tl.program_id(1), CHUNKS.per_program)
    row, token = table + index * row_stride, chunk_columns(chunks, CHUNKS)
    address, num_logprobs = tl.load(row + ADJUSTMENTS), tl.load(row + NUM_LOGPROBS)
    mask, slots = token < vocab_size, index * CHUNKS.per_row + chunks
    pdl_wait(USE_PDL)
    x = tl.load(logits + index * vocab_size + token, mask=mask, other=float("-inf"))
    keys = tl.max(to_keys(x, True), 1)
    tl.store(raw_maxima + slots, keys)
    if num_logprobs >= 0:
        shift = tl.maximum(tl.max(x), -1e30)
        lse = shift + tl.log(tl.sum(tl.exp(x - shift)))
        tl.store(partial_lse + index * (CHUNKS.per_row // CHUNKS.per_program) + tl.program_id(1), lse)
    if address != 0:
        counts = tl.load(as_pointer(address, tl.int32) + token, mask=mask, other=0)
        for back in range(tl.load(row + OFFSET).to(tl.int32)):  # the drafts up to this row
            counts += 2 * (token == tl.load(row - back * row_stride + TOKEN)).to(tl.int32)
        bias = as_pointer(address, tl.float32) + vocab_size + token
        y, penalty = x + tl.load(bias, mask=mask, other=0.0), load_float(row, REPETITION_PENALTY)
        y = tl.where(counts != 0, tl.where(y < 0, y * penalty, y / penalty), y)
        y -= (counts >> 1) * load_float(row, FREQUENCY_PENALTY)
        y -= tl.where(counts > 1, load_float(row, PRESENCE_PENALTY), 0.0)
        mask_row = tl.load(row + MASK)
        if mask_row >= 0:
            words = tl.load(masks + mask_row * tl.cdiv(vocab_size, 32) + (token >> 5), mask=mask, other=0)
            y = tl.where(((words >> (token & 31)) & 1) != 0, y, float("-inf"))
        tl.store(adjusted + index * vocab_size + token, y, mask=mask)
        keys = tl.max(to_keys(y, False), 1)
    tl.store(maxima + slots, keys)


@triton.jit(do_not_specialize=["row_stride"])
def next_token_kernel(
    logits: Pointer, adjusted: Pointer, table: Pointer, maxima: Pointer, raw_maxima: Pointer,
    partial_lse: Pointer, tokens: Pointer, ring: Pointer, row_stride: Scalar, vocab_size: Scalar,
    CHUNKS: Constants, USE_PDL: tl.constexpr,
) -> None:  # fmt: skip
    """Draw each row's token, post it to the host, and advance the row by one position."""
    index = tl.program_id(0).to(tl.int64)
    row = table + index * row_stride
    position, step = tl.load(row + POSITION), tl.load(row + STEP)
    seed, top_k = tl.load(row + SEED), tl.load(row + TOP_K).to(tl.int32)
    address, num_logprobs = tl.load(row + ADJUSTMENTS), tl.load(row + NUM_LOGPROBS)
    temperature = load_float(row, TEMPERATURE)
    top_p, min_p = load_float(row, TOP_P), load_float(row, MIN_P)
    draw = position + tl.load(row + DRAW_AHEAD)
    is_final = tl.load(row + COUNT) == 0  # and not a draw that a verifying step may drop
    pdl_wait(USE_PDL)
    if position < 0:
        return
    # Selected as integers, because AMD's back end cannot merge pointers.
    adjusted = tl.where(address != 0, adjusted.to(tl.int64), logits.to(tl.int64))
    adjusted = as_pointer(adjusted, tl.float32) + index * vocab_size
    logits += index * vocab_size
    maxima += index * CHUNKS.per_row
    raw_maxima += index * CHUNKS.per_row
    is_valid = tl.max(load_chunk_max(raw_maxima, vocab_size, CHUNKS)) < INFINITY_KEY
    scores = (adjusted, 1, vocab_size)
    if is_valid & (temperature != 0):
        token = sample_token(
            scores, maxima, seed, draw.to(tl.int32), temperature, top_k, top_p, min_p, CHUNKS
        )
    else:
        token = greedy_token(scores, maxima, CHUNKS)

    result = ring + (index * RING_SIZE + step % RING_SIZE) * RESULT_WORDS
    if num_logprobs >= 0:
        partial_lse += index * (CHUNKS.per_row // CHUNKS.per_program)
        _store_logprobs(result, (logits, 1, vocab_size), raw_maxima, partial_lse, token, num_logprobs, CHUNKS)
    if (address != 0) & is_final:
        tl.atomic_add(address.to(tl.pointer_type(tl.int32)) + token, 2, sem="relaxed")
    tl.debug_barrier()  # every thread has read the old position
    tl.store(tokens + index, token)
    tl.store(row + POSITION, position + 1)
    tl.store(row + STEP, step + 1)
    tl.store(result, tl.where(is_valid, token, INVALID_TOKEN))


@triton.jit
def _store_logprobs(
    result: Pointer, row: tl.tuple, maxima: Pointer, partial_lse: Pointer, token: Scalar, count: Scalar,
    CHUNKS: Constants,
) -> None:  # fmt: skip
    """Takes the largest logit `count` times, each from the chunk with the largest remaining maximum."""
    logits, _stride, vocab_size = row
    program = tl.arange(0, CHUNKS.per_row // CHUNKS.per_program)
    is_used = program * (CHUNKS.per_program * CHUNKS.size) < vocab_size
    parts = tl.load(partial_lse + program, mask=is_used, other=float("-inf"))
    lse = tl.max(parts) + tl.log(tl.sum(tl.exp(parts - tl.max(parts))))
    tl.store(result + 1, (tl.load(logits + token) - lse).to(tl.int32, bitcast=True))

    remaining = load_chunk_max(maxima, vocab_size, CHUNKS)
    last_key, last_id = tl.max(remaining), tl.full((), -1, tl.int32)
    for rank in range(count.to(tl.int32)):
        key, chunk = tl.max(remaining, 0, return_indices=True)
        ids = chunk * CHUNKS.size + tl.arange(0, CHUNKS.size)
        keys = load_keys(row, ids, True, True)
        best = tl.min(tl.where((keys == key) & ((key < last_key) | (ids > last_id)), ids, 0x7FFFFFFF))
        tl.store(result + 2 + 2 * rank, best)
        tl.store(result + 3 + 2 * rank, (to_floats(key) - lse).to(tl.int32, bitcast=True))
        next_key = tl.max(tl.where((keys < key) | ((keys == key) & (ids > best)), keys, PAD_KEY))
        remaining = tl.where(tl.arange(0, CHUNKS.per_row) == chunk, next_key, remaining)
        last_key, last_id = key, best
