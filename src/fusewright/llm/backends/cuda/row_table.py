"""The table on the device that tells a decode step what each row is doing.

A row is int64 fields, and then the addresses of its pages, by position and within that by group. The step
advances the position itself, so the host writes the table only when the batch changes or a row needs a page.
"""

import weakref
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Protocol

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor

from fusewright.llm.backends.rows import DecodeRows, RowState
from fusewright.llm.backends.torch_runner import TorchRunner
from fusewright.llm.engine.request import Request
from fusewright.llm.engine.runner import Masks, WorkItem
from fusewright.runtime.language import Pointer, Scalar
from fusewright.runtime.layout import cdiv

POSITION = tl.constexpr(0)  # -1 in a vacant row
STEP = tl.constexpr(1)  # counts the runner's steps, and so picks the slot of the output ring
SEED, TOP_K = tl.constexpr(2), tl.constexpr(3)
NUM_LOGPROBS = tl.constexpr(4)  # -1 if none are wanted
ADJUSTMENTS = tl.constexpr(5)  # the address of the request's `_adjustments`, or 0
# These hold the bits of a float32.
TEMPERATURE, TOP_P, MIN_P, REPETITION_PENALTY, PRESENCE_PENALTY, FREQUENCY_PENALTY = map(
    tl.constexpr, range(6, 12)
)
IS_LONG = tl.constexpr(12)  # 1 if the row takes LongRoPE's long frequencies
# Addresses: the recurrent state before position p is at field STATES + p % NUM_STATES. They may all be one.
STATES, NUM_STATES = tl.constexpr(13), tl.constexpr(3)
MASK = tl.constexpr(16)  # its row of `RowTable.masks`, or -1 if it has no grammar
DRAW_AHEAD = tl.constexpr(17)  # 1 for an MTP head, which draws as the model will at the next position
# These are 0 except in a `TokenTable`: the position of the request's first row, and this row's offset from it
# (both -1 if vacant); the request's number of rows, and how many it keeps; the input token; its own row.
START, OFFSET, COUNT, KEPT, TOKEN, REQUEST = map(tl.constexpr, range(18, 24))  # START is 16-byte aligned
PAGES = tl.constexpr(24)


@triton.jit
def load_float(row: Pointer, FIELD: tl.constexpr) -> Scalar:
    return tl.load(row + FIELD).to(tl.int32).to(tl.float32, bitcast=True)


@triton.jit
def as_pointer(address: Scalar, DTYPE: tl.constexpr) -> Pointer:
    return tl.multiple_of(address.to(tl.pointer_type(DTYPE)), 16)


@triton.jit
def state_at(row: Pointer, position: Scalar, layer_bytes: Scalar) -> Pointer:
    """One layer's recurrent state before that position."""
    return as_pointer(tl.load(row + STATES + position % NUM_STATES) + layer_bytes, tl.float32)


class Rows(Protocol):
    """What a step reads: a `RowTable`, or another table with its layout."""

    runner: TorchRunner
    table: Tensor
    stride: int
    tokens: Tensor
    masks: Tensor


@dataclass
class _RowState(RowState):
    adjustments: Tensor | None = None
    values: np.ndarray = field(default_factory=lambda: np.empty(0))  # its row of the table
    num_states: int = 0  # in the ring that the row lists, which shrinks when memory is short


class RowTable:
    def __init__(self, runner: TorchRunner) -> None:
        self.runner, self.rows = (
            weakref.proxy(runner),
            DecodeRows(),
        )  # no cycle, so that a model is freed at once
        self.num_groups, self.page_size = len(runner.allocator.windows), runner.allocator.page_size
        self.stride = PAGES.value + self.num_groups * cdiv(runner.max_context, self.page_size)
        self.table = torch.zeros(runner.max_batch, self.stride, dtype=torch.int64, device=runner.device)
        self.tokens = torch.zeros(runner.max_batch, dtype=torch.int64, device=runner.device)
        words = cdiv(runner.model.spec.vocab_size, 32)
        self.masks = torch.empty(runner.max_batch, words, dtype=torch.int32, device=runner.device)
        self._has_states = runner.allocator.state_pages > 0
        self.masked_rows: list[int] = []  # those that have a grammar; the nth has row n of `masks`

    def update(self, items: Sequence[WorkItem], num_rows: int, step: int) -> None:
        """Make the first rows describe these items, and the rest of `num_rows` vacant."""
        turned = [request for request, start, _ in items if start % self.page_size == 0]
        if self._has_states:
            turned += [
                r for r, _, _ in items if r.runner_state and r.runner_state.num_states != len(r.pages.states)
            ]
        if not turned and self.rows.is_unchanged(items):
            return
        inputs = self.rows.reassign(items)
        for request in self.rows.requests:
            if request.runner_state is None:
                request.runner_state = _RowState(adjustments=self._adjustments(request))
                turned.append(request)
        for request in turned:
            request.runner_state.values = self.describe(request)
            request.runner_state.num_states = len(request.pages.states)

        # Two more columns carry the input tokens, so that one copy does.
        rows = [request.runner_state.values for request in self.rows.requests]
        host = np.zeros((num_rows, max(map(len, rows)) + 2), np.int64)
        for target, values in zip(host, rows, strict=False):
            target[: len(values)] = values
        host[:, POSITION.value] = [item.start for item in items] + [-1] * (num_rows - len(items))
        host[:, STEP.value], host[len(items) :, NUM_LOGPROBS.value] = step, -1
        self.masked_rows = [row for row, item in enumerate(items) if item.request.grammar is not None]
        host[:, MASK.value] = -1
        host[self.masked_rows, MASK.value] = range(len(self.masked_rows))
        host[: len(items), -2], host[: len(items), -1] = inputs
        staged = self.runner.upload(torch.from_numpy(host))
        self.table[:num_rows, : host.shape[1] - 2] = staged[:, :-2]
        tokens = staged[:, -2]
        if max(inputs.sources) >= 0:
            tokens = torch.where(staged[:, -1] < 0, tokens, self.tokens[staged[:, -1]])
        self.tokens[:num_rows] = tokens

    def write_masks(self, masks: Masks, rows: Sequence[int]) -> None:
        """Queue the copy, which may wait behind the forward pass. A row that has none may draw any token."""
        used = self.masks[: len(rows)]
        host = torch.empty(
            used.shape, dtype=used.dtype, device="cpu", pin_memory=self.runner.stream is not None
        )
        for words, row in zip(host.numpy(), rows, strict=True):
            words[:] = np.frombuffer(masks[row], np.int32, len(words)) if row in masks else -1
        used.copy_(host, non_blocking=True)

    def clear(self) -> None:
        self.rows.clear()
        self.table[:, : PAGES.value] = 0
        self.table[:, POSITION.value] = -1

    def describe(self, request: Request) -> np.ndarray:
        """Its row, but for the fields that change from step to step."""
        params, adjustments = request.params, request.runner_state.adjustments
        floats = [params.temperature, params.top_p, params.min_p]
        floats += [params.repetition_penalty, params.presence_penalty, params.frequency_penalty]
        fields = [0, 0, params.seed, params.top_k, -1 if params.logprobs is None else params.logprobs]
        fields += [
            0 if adjustments is None else adjustments.data_ptr(),
            *np.array(floats, np.float32).view(np.int32),
            request.is_long,
        ]
        if request.pages.states:
            fields += [request.pages.state_at(position).data_ptr() for position in range(NUM_STATES.value)]
        row = np.zeros(PAGES.value + self.num_groups * max(map(len, request.pages.groups)), np.int64)
        row[: len(fields)] = fields
        for group, pages in enumerate(request.pages.groups):
            addresses = [0 if page is None else page.data.data_ptr() for page in pages]
            row[PAGES.value + group :: self.num_groups][: len(pages)] = addresses
        return row

    def _adjustments(self, request: Request) -> Tensor | None:
        """Two vectors over the vocabulary, for a request with a bias, penalties or a grammar.

        The first counts 1 for a token of the prompt, and 2 each time that it was generated. The second is
        the bias, in float32.
        """
        if not request.params.adjusts_logits and request.grammar is None:
            return None
        runner, bias = self.runner, request.params.logit_bias
        tokens = np.array(request.tokens)
        seen, index = np.unique(tokens, return_inverse=True)
        counts = 2 * np.bincount(index[request.prompt_length :], minlength=len(seen))
        counts[index[: request.prompt_length]] |= 1
        vocab_size = runner.model.spec.vocab_size
        places = np.concatenate((seen, np.array(list(bias), np.int64) + vocab_size))
        values = np.concatenate((counts, np.array(list(bias.values()), np.float32).view(np.int32)))
        places_on_device, values_on_device = runner.upload(torch.from_numpy(np.stack((places, values))))
        adjustments = torch.zeros(2 * vocab_size, dtype=torch.int32, device=runner.device)
        return adjustments.index_copy_(0, places_on_device, values_on_device.int())
