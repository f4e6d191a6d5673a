"""The end of a decode step: the repetition penalty, the draw, and each row's move to its next position.

The step leaves its tokens and positions on the device, so that steps can be queued before the host knows a
single token. A vacant row has position -1.
"""

from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor

from fusewright.llm.backends.torch_backend import MAX_BATCH
from fusewright.llm.engine.runner import WorkItem
from fusewright.ops.common import selection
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

RING_SIZE = tl.constexpr(8)  # tokens per row that the host may leave unread


class Sampler:
    """Each row's state on the device, and the two launches that advance it."""

    def __init__(self, rows: int, vocab_size: int, device: torch.device, use_pdl: bool) -> None:
        self.rows, self.vocab_size, self.device, self.use_pdl = rows, vocab_size, device, use_pdl
        # Token, position, seed and top_k. The stride is the same for any `rows`, and so is the kernel.
        self._state = torch.zeros(4, MAX_BATCH, dtype=torch.int64, device=device)
        self.tokens, self.positions = self._state[0], self._state[1].fill_(-1)
        # Temperature, top_p, min_p and repetition penalty.
        self._params = torch.zeros(rows, 4, dtype=torch.float32, device=device)
        self._seen = torch.zeros(rows, vocab_size, dtype=torch.int8, device=device)
        # The GPU writes tokens straight into pinned memory, so no copy stands between two steps.
        self._ring = torch.zeros(
            rows, RING_SIZE.value, dtype=torch.int32, device="cpu", pin_memory=device.type == "cuda"
        )
        self._ring_array = self._ring.numpy()
        self._chunks = selection.config(vocab_size)
        self._workspace = self._chunks.workspace(rows, device)()

    def set_row(self, row: int, item: WorkItem) -> None:
        params, tokens = item.request.params, item.request.tokens[: item.end]
        upload(self._state[:, row], [tokens[-1], item.start, params.seed, params.top_k])
        upload(self._params[row], [params.temperature, params.top_p, params.min_p, params.repetition_penalty])
        if params.repetition_penalty != 1:
            on_device = torch.tensor(tokens, device="cpu").to(self.device, non_blocking=True)
            self._seen[row].zero_().index_fill_(0, on_device, 1)

    def sampled_at(self, row: int, position: int) -> int:
        """The token drawn by a step that has ended."""
        return int(self._ring_array[row, position % RING_SIZE.value])

    def __call__(self, logits: Tensor) -> None:
        chunks = self._chunks
        common = {"vocab_size": self.vocab_size, "USE_PDL": self.use_pdl, "launch_pdl": self.use_pdl}
        grid = (self.rows, chunks.programs_per_row(self.vocab_size))
        penalize = Launch(penalize_kernel, grid, self.device, CHUNKS=chunks, **common)
        penalize(logits, self._seen, self._params, self._workspace)
        draw = Launch(
            next_token_kernel, (self.rows,), self.device, STRIDE=MAX_BATCH, **common, **chunks.options()
        )
        draw(logits, self._workspace, self._state, self._params, self._seen, self._ring)


def upload(destination: Tensor, values: Sequence[object]) -> None:
    destination.copy_(torch.tensor(values, dtype=destination.dtype, device="cpu"), non_blocking=True)


@triton.jit
def penalize_kernel(
    logits: Pointer, seen: Pointer, settings: Pointer, workspace: Pointer, vocab_size: Scalar,
    CHUNKS: Constants, USE_PDL: tl.constexpr,
) -> None:  # fmt: skip
    """Apply the repetition penalty in place, and store each chunk's maximum for the sampler."""
    pdl_launch_dependents(USE_PDL)
    row, chunks = tl.program_id(0), block_indices(tl.program_id(1), CHUNKS.per_program)
    token = chunk_columns(chunks, CHUNKS)
    mask, offsets = token < vocab_size, row * vocab_size + token
    penalty = tl.load(settings + 4 * row + 3)
    repeated = tl.load(seen + offsets, mask=mask, other=0) != 0
    pdl_wait(USE_PDL)
    scores = tl.load(logits + offsets, mask=mask, other=float("-inf"))
    scores = tl.where(repeated, tl.where(scores < 0, scores * penalty, scores / penalty), scores)
    tl.store(logits + offsets, scores, mask=repeated)
    tl.store(workspace + row * CHUNKS.per_row + chunks, tl.max(to_keys(scores, False), 1))


@triton.jit
def next_token_kernel(
    logits: Pointer, workspace: Pointer, state: Pointer, settings: Pointer, seen: Pointer, ring: Pointer,
    vocab_size: Scalar, STRIDE: tl.constexpr, CHUNKS: Constants, USE_PDL: tl.constexpr,
) -> None:  # fmt: skip
    """Draw each row's token, post it to the host, and advance the row by one position."""
    row = tl.program_id(0)
    state += row
    position, seed, top_k = tl.load(state + STRIDE), tl.load(state + 2 * STRIDE), tl.load(state + 3 * STRIDE)
    settings += 4 * row
    temperature, top_p, min_p = tl.load(settings), tl.load(settings + 1), tl.load(settings + 2)
    pdl_wait(USE_PDL)
    if position < 0:
        return
    scores = (logits + row * vocab_size, 1, vocab_size)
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
    tl.store(state + STRIDE, position + 1)
    tl.store(seen + row * vocab_size + token, 1)
    tl.store(ring + row * RING_SIZE + position % RING_SIZE, token)
