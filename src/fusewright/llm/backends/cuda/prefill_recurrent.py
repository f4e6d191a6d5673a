"""The recurrent layers of a packed prefill batch."""

from collections.abc import Sequence

from torch import Tensor

from fusewright.llm.backends.cuda.buffers import Buffers
from fusewright.llm.backends.reference import recurrent
from fusewright.llm.backends.torch_runner import TorchRunner
from fusewright.llm.engine.runner import WorkItem
from fusewright.llm.models.weights import GatedDelta, ShortConv


class RecurrentPrefill:
    def __init__(self, runner: TorchRunner, items: Sequence[WorkItem], buffers: Buffers) -> None:
        self._kv, self._items = runner.allocator, items

    def gated_delta(self, qkv: Tensor, z: Tensor, b: Tensor, a: Tensor, layer: GatedDelta) -> Tensor:
        return recurrent.gated_delta(self._kv, self._items, qkv, z, b, a, layer)

    def short_conv(self, bcx: Tensor, layer: ShortConv) -> Tensor:
        return recurrent.short_conv(self._kv, self._items, bcx, layer)
