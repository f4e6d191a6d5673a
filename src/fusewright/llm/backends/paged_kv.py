"""Pages of the KV cache as PyTorch tensors."""

import contextlib
from collections import defaultdict
from typing import NamedTuple

import torch
from torch import Tensor

from fusewright.llm.loader import memory
from fusewright.llm.models.spec import MAX_POSITIONS, ModelSpec

PAGE_SIZE = 128  # positions; a multiple of every attention tile
RESERVE_BYTES = 2**30  # of the device's free memory, left for activations
GROWTH_BYTES = 2**30  # by which the cache may grow before the device's free memory is read again


class LayerSlot(NamedTuple):
    """Where a layer's `[2, num_kv_heads, page_size, head_dim]`, keys and then values, lies in a page."""

    group: int
    offset: int  # in units of `page_size` elements, so that a kernel knows its alignment


class PagedKV:
    """A `PageAllocator`. Each page is one tensor, so PyTorch's caching allocator is the pool, and memory that
    generation gives back is there for a training run.
    """

    def __init__(
        self,
        spec: ModelSpec,
        dtype: torch.dtype,
        device: torch.device,
        max_context: int,
        max_bytes: int | None,
    ) -> None:
        self.spec, self.dtype, self.device, self.page_size = spec, dtype, device, PAGE_SIZE
        by_window = defaultdict(list)
        for index, layer in enumerate(spec.layers):
            by_window[MAX_POSITIONS if layer.mixer.window >= max_context else layer.mixer.window].append(
                index
            )
        group_size = min(map(len, by_window.values()))  # so that all groups' pages have one size
        windows: list[int] = []
        self.slots: dict[int, LayerSlot] = {}
        self.page_elements = 0
        for window, layers in by_window.items():
            for first in range(0, len(layers), group_size):
                offset = 0
                for index in layers[first : first + group_size]:
                    self.slots[index] = LayerSlot(len(windows), offset)
                    offset += 2 * spec.layers[index].mixer.kv_size
                windows.append(window)
                self.page_elements = max(self.page_elements, offset * self.page_size)
        self.windows, self.page_bytes = tuple(windows), self.page_elements * dtype.itemsize
        self.max_pages = None if max_bytes is None else max_bytes // self.page_bytes
        self.state_pages = 0
        self._known_to_fit = 0

    def can_hold(self, num_live: int, num_new: int) -> bool:
        total = num_live + num_new
        if self.max_pages is not None and total > self.max_pages:
            return False
        if total > self._known_to_fit and (free := memory.available(self.device)) is not None:
            # The allocator's blocks waste up to an eighth. On a nearly full device, half of the rest will do.
            usable = max(free - RESERVE_BYTES, free // 2) * 7 // 8
            self._known_to_fit = (
                num_live + min(usable, num_new * self.page_bytes + GROWTH_BYTES) // self.page_bytes
            )
            return total <= self._known_to_fit
        return True

    def max_cached_pages(self) -> int:
        """Without a limit from the user, prefixes that no request is using take a quarter of free memory."""
        if self.max_pages is not None:
            return self.max_pages
        return (memory.available(self.device) or 4 * GROWTH_BYTES) // 4 // self.page_bytes

    def allocate(self) -> Tensor:
        with contextlib.suppress(MemoryError), memory.oom_as_memory_error(self.device, "generating"):
            return torch.empty(self.page_elements, dtype=self.dtype, device=self.device)
        self._known_to_fit = 0
        raise MemoryError

    def allocate_state(self) -> Tensor:
        raise NotImplementedError

    def copy_state(self, source: Tensor, target: Tensor) -> None:
        target.copy_(source)

    def layer_view(self, page: Tensor, layer_index: int) -> Tensor:
        spec, offset = self.spec.layers[layer_index].mixer, self.slots[layer_index].offset * self.page_size
        shape = (2, spec.num_kv_heads, self.page_size, spec.head_dim)
        return page[offset : offset + 2 * self.page_size * spec.kv_size].view(shape)
