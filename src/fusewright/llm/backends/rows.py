"""Where each row of a decode step gets its input token, when sampled tokens stay on the device."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from fusewright.llm.engine.request import Request
from fusewright.llm.engine.runner import PendingOutput, StepOutput, WorkItem


@dataclass
class RowState:
    """A request's `runner_state`."""

    last_step: tuple[PendingOutput, int] | None = None  # and its row there, once it has left the batch


class RowInputs(NamedTuple):
    tokens: list[int]  # of the rows whose token the host knows
    sources: list[int]  # the row of the previous step whose token each row takes, or else -1


class DecodeRows:
    """Row i of a step is its item i. Batches of several schedulers may alternate."""

    def __init__(self) -> None:
        self.requests: list[Request] = []
        self.pending: PendingOutput = StepOutput  # of the previous step; the runner sets it

    def is_unchanged(self, items: Sequence[WorkItem]) -> bool:
        """Whether every row just continues from the token that it sampled in the previous step."""
        requests = [request for request, _, _ in items if request.runner_state and request.probe is None]
        return len(requests) == len(items) and requests == self.requests

    def reassign(self, items: Sequence[WorkItem]) -> RowInputs:
        """A request that is back after another batch's turn may have to wait for its latest step."""
        previous, inputs = {request: row for row, request in enumerate(self.requests)}, RowInputs([], [])
        for request, start, _ in items:
            token, source = 0, -1
            if start < len(request.tokens):
                token = request.tokens[start]
            elif request in previous:
                source = previous[request]
            else:
                pending, row = request.runner_state.last_step
                token = max(pending().tokens[row], 0)  # an invalid one will end the request
            inputs.tokens.append(token)
            inputs.sources.append(source)
        self.clear()
        self.requests = [item.request for item in items]
        return inputs

    def clear(self) -> None:
        for row, request in enumerate(self.requests):
            if request.runner_state is not None:
                request.runner_state.last_step = (self.pending, row)
        self.requests = []
