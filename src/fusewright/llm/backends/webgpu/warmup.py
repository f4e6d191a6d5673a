"""Batches that between them use every variant of the generator's shaders."""

from collections.abc import Iterator

import torch

from fusewright.llm.backends.webgpu.model import WebGPUModel
from fusewright.llm.backends.webgpu.steps import SPLIT_SIZE
from fusewright.llm.engine.pages import Page
from fusewright.llm.engine.request import Probe, Request, SamplingParams
from fusewright.llm.engine.runner import Batch, WorkItem
from fusewright.webgpu.ops.gemm import MAX_GEMV_ROWS

GEMV_ROWS = (1, 2, 3)  # one for each of its block sizes
OPTIONS = (SamplingParams(repetition_penalty=2.0, logprobs=0), SamplingParams(logit_bias={0: 1}, logprobs=1))


class _AnyText:
    """A grammar that allows everything."""

    is_complete = False

    def accept(self, token: int) -> None:
        pass

    def fork(self) -> "_AnyText":
        return self

    def mask(self) -> None:
        return None


def example_batches(
    model: WebGPUModel, max_batch: int, max_prefill_tokens: int, ring_size: int
) -> Iterator[Batch]:
    allocator = model.new_allocator()

    def new_states(count: int) -> list[Page]:
        return [Page(allocator.allocate_state()) for _ in range(count * allocator.state_pages)]

    def new_request(params: SamplingParams, length: int = 1, probe: Probe | None = None) -> Request:
        request = Request([0] * length, 1, params, probe=probe)
        request.pages.groups, request.pages.states = [[Page(allocator.allocate())]], new_states(1)
        return request

    def scored(count: int) -> WorkItem:
        probe = Probe("logprobs", torch.empty(count, device="cpu"), count)
        return WorkItem(new_request(SamplingParams(), count + 1, probe), 0, count)

    longest = model.max_context
    for total in (*GEMV_ROWS, MAX_GEMV_ROWS + 1, max_prefill_tokens):
        yield Batch(prefill=[scored(min(total - first, longest)) for first in range(0, total, longest)])
    for params in OPTIONS:
        yield Batch(decode=[WorkItem(new_request(params), 0, 1)])

    # As in a chat's turn under a grammar: a snapshot, a ring of recurrent states, and masks.
    turn = new_request(SamplingParams(), 2)
    turn.pages.snapshots = dict(enumerate(new_states(1), 1))
    yield Batch(prefill=[WorkItem(turn, 0, 1)])
    turn.pages.states, turn.grammar = new_states(ring_size), _AnyText()
    yield Batch(decode=[WorkItem(turn, 0, 1)], build_masks=dict)

    # The batch shrinks, and then its last row grows long enough to be split.
    requests = [new_request(SamplingParams()) for _ in GEMV_ROWS[:max_batch]]
    for position in range(len(requests)):
        yield Batch(decode=[WorkItem(request, position, 1) for request in requests[position:]])
    yield Batch(decode=[WorkItem(requests[-1], min(SPLIT_SIZE, longest - 1), 1)])
