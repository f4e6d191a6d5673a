"""The KV cache of one sequence, contiguous in each layer."""

from collections.abc import Callable
from typing import Any

from fusewright.llm.engine.request import Request
from fusewright.llm.engine.runner import WorkItem
from fusewright.llm.models.spec import MAX_POSITIONS, AttentionSpec, ModelSpec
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


class ContiguousKV:
    """A `PageAllocator` whose one page for each sequence is a `KVCache`, which starts empty and grows."""

    page_size = MAX_POSITIONS
    windows: tuple[int, ...] = (MAX_POSITIONS,)
    max_pages: int | None = None
    state_pages = 0

    def __init__(self, spec: ModelSpec, resize: Resize) -> None:
        self._spec, self._resize = spec, resize

    def can_hold(self, num_live: int, num_new: int) -> bool:
        return True  # WebGPU does not tell how much memory is free

    def allocate(self) -> KVCache:
        return KVCache(self._spec, self._resize)

    def allocate_state(self) -> Any:
        raise NotImplementedError

    def copy_state(self, source: Any, target: Any) -> None:
        raise NotImplementedError


def cache_of(request: Request) -> KVCache:
    [[page]] = request.pages.groups
    assert page is not None
    return page.data


def reserve(item: WorkItem) -> bool:
    """Make room for the item in its request's cache. Returns whether the tensors moved."""
    request = item.request
    expected = min(request.max_computed, request.prompt_length + HEADROOM)
    return cache_of(request).reserve(max(item.end, expected))
