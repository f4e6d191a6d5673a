"""The forward pass of a decode step whose drafts may be rejected.

The KV cache needs no undoing, as later steps overwrite it. A recurrent state is restored from a copy, and the
accepted positions' updates are made again from a log of the layers' inputs.
"""

from collections.abc import Callable, Sequence
from itertools import accumulate

from torch import Tensor

from fusewright.llm.backends.reference import recurrent
from fusewright.llm.backends.reference.projections import TorchProjections
from fusewright.llm.backends.reference.steps import TorchSteps
from fusewright.llm.backends.torch_runner import TorchRunner
from fusewright.llm.engine.runner import WorkItem
from fusewright.llm.models.weights import GatedDelta, Mixer, ShortConv


class VerifySteps(TorchSteps):
    def __init__(self, runner: TorchRunner, items: Sequence[WorkItem]) -> None:
        super().__init__(runner, items, TorchProjections(runner.model))
        self.first_rows = [0, *accumulate(self.lengths[:-1])]
        self._log: list[tuple[Callable[..., Tensor], tuple[Tensor, ...], Mixer]] = []
        self._states_before = {
            request: request.pages.state_at(start).clone()
            for request, start, count in items
            if count > 1 and request.pages.states
        }

    def gated_delta(self, qkv: Tensor, z: Tensor, b: Tensor, a: Tensor, layer: GatedDelta) -> Tensor:
        self._log.append((recurrent.gated_delta, (qkv, z, b, a), layer))
        return super().gated_delta(qkv, z, b, a, layer)

    def short_conv(self, bcx: Tensor, layer: ShortConv) -> Tensor:
        self._log.append((recurrent.short_conv, (bcx,), layer))
        return super().short_conv(bcx, layer)

    def roll_back(self, item: WorkItem, first_row: int, count: int) -> None:
        """Leave the item's state as after its first `count` positions."""
        request, start, _ = item
        if count == item.count or not request.pages.states:
            return
        request.pages.state_at(start).copy_(self._states_before[request])
        kept, rows = [WorkItem(request, start, count)], slice(first_row, first_row + count)
        for update, inputs, layer in self._log:
            update(self.runner.allocator, kept, *(x[rows] for x in inputs), layer)
