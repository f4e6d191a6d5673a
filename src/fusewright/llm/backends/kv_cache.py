"""The KV cache of one sequence, contiguous in each layer."""

from collections.abc import Callable, Iterable
from typing import Any

from fusewright.llm.engine.runner import WorkItem
from fusewright.llm.models.spec import AttentionSpec, ModelSpec
from fusewright.runtime.layout import cdiv

GRANULARITY = 256  # capacities are multiples of this, so that the allocator can reuse their blocks
HEADROOM = 256  # positions set aside for new tokens when a request starts

# From a layer's spec, its old tensor if any, and a capacity, to a tensor that begins with the old one's data.
Resize = Callable[[AttentionSpec, Any, int], Any]


class KVCache:
    """One tensor per layer, in the back end's layout. Unwritten positions are never read."""

    def __init__(self, spec: ModelSpec, resize: Resize) -> None:
        self._spec, self._resize = spec, resize
        self.layers: list[Any] = [None] * len(spec.layers)
        self.capacity = 0

    def reserve(self, positions: int) -> bool:
        """Returns whether the tensors moved."""
        if positions <= self.capacity:
            return False
        capacity = cdiv(max(positions, self.capacity * 3 // 2), GRANULARITY) * GRANULARITY
        self.capacity = 0  # after a failure the layers differ in size, so the next call must resize them all
        # One layer at a time, so that both sizes are never held whole.
        for index, layer in enumerate(self._spec.layers):
            self.layers[index] = self._resize(layer.mixer, self.layers[index], capacity)
        self.capacity = capacity
        return True


def reserve(items: Iterable[WorkItem], new_cache: Callable[[], KVCache]) -> list[WorkItem]:
    """Give each item's request a KV cache with room for it. Returns the items whose tensors moved."""
    moved = []
    for item in items:
        request = item.request
        if request.kv_cache is None:
            request.kv_cache = new_cache()
        expected = min(request.max_length, request.prompt_length + HEADROOM)
        if request.kv_cache.reserve(max(item.end, expected)):
            moved.append(item)
    return moved
