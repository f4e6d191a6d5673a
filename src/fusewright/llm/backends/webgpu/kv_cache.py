"""The KV cache of one sequence, contiguous in each layer, and the allocator of caches and states."""

from collections.abc import Callable
from typing import Any

from fusewright.llm.backends.webgpu.recurrent import State, state_shape
from fusewright.llm.engine.request import Request
from fusewright.llm.engine.runner import WorkItem
from fusewright.llm.models.spec import MAX_POSITIONS, AttentionSpec, ModelSpec
from fusewright.runtime.layout import cdiv
from fusewright.webgpu import ComputeEngine

GRANULARITY = 256  # capacities are multiples of this, so that the allocator can reuse their blocks
HEADROOM = 256  # positions set aside for new tokens when a request starts

# From a layer's spec, its old tensor if any, and a capacity, to a tensor that begins with the old one's data.
Resize = Callable[[AttentionSpec, Any, int], Any]


class KVCache:
    """One tensor per layer that has a cache, in the back end's layout. Unwritten positions are never read."""

    def __init__(self, spec: ModelSpec, resize: Resize) -> None:
        self._spec, self._resize = spec, resize
        self.layers: dict[int, Any] = dict.fromkeys(spec.kv_layers)
        self.capacity = 0

    def reserve(self, positions: int) -> bool:
        """Returns whether the tensors moved."""
        if positions <= self.capacity:
            return False
        capacity = cdiv(max(positions, self.capacity * 3 // 2), GRANULARITY) * GRANULARITY
        self.capacity = 0  # after a failure the layers differ in size, so the next call must resize them all
        # One layer at a time, so that both sizes are never held whole.
        for index, attention in self._spec.kv_layers.items():
            self.layers[index] = self._resize(attention, self.layers[index], capacity)
        self.capacity = capacity
        return True


class ContiguousKV:
    """A `PageAllocator` whose one page for each sequence is a `KVCache`, which starts empty and grows."""

    page_size = MAX_POSITIONS
    windows: tuple[int, ...] = (MAX_POSITIONS,)
    max_pages: int | None = None

    def __init__(self, engine: ComputeEngine, spec: ModelSpec, resize: Resize) -> None:
        self._engine, self._spec, self._resize = engine, spec, resize
        self.state_pages = int(bool(spec.recurrent_layers))

    def can_hold(self, num_live: int, num_new: int) -> bool:
        return True  # WebGPU does not tell how much memory is free

    def allocate(self) -> KVCache:
        return KVCache(self._spec, self._resize)

    def allocate_state(self) -> State:
        return {i: self._engine.empty(state_shape(layer)) for i, layer in self._spec.recurrent_layers.items()}

    def copy_state(self, source: State, target: State) -> None:
        for index, layer in source.items():
            self._engine.copy(layer, target[index])


def cache_of(request: Request) -> KVCache:
    [[page]] = request.pages.groups
    assert page is not None
    return page.data


def reserve(item: WorkItem) -> bool:
    """Make room for the item in its request's cache. Returns whether the tensors moved."""
    request = item.request
    expected = min(request.max_computed, request.prompt_length + HEADROOM)
    return cache_of(request).reserve(max(item.end, expected))
