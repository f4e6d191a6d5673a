"""Pages of the KV cache, and recurrent states, as PyTorch tensors."""

import contextlib
from collections import defaultdict
from typing import NamedTuple

import torch
from torch import Tensor

from fusewright.llm.engine.runner import MAX_DRAFTS
from fusewright.llm.loader import memory
from fusewright.llm.models.spec import MAX_POSITIONS, ModelSpec
from fusewright.runtime.layout import cdiv

PAGE_SIZE = 128  # positions; a multiple of every attention tile
HIDDEN_ROWS = MAX_DRAFTS + 1  # see `hidden_view`
RESERVE_BYTES = 2**30  # of the device's free memory, left for activations
GROWTH_BYTES = 2**30  # by which the cache may grow before the device's free memory is read again


class LayerSlot(NamedTuple):
    """Where a layer's `[2, num_kv_heads, page_size, head_dim]`, keys and then values, lies in a page."""

    group: int
    offset: int  # in units of `page_size` elements, so that a kernel knows its alignment


class LayerState(NamedTuple):
    """One layer's part of a recurrent state, in this order."""

    matrix: Tensor  # flat; empty for a short convolution
    # `[conv_width, channels]`, with the input at position p in row p % conv_width. A decode step so writes
    # the one row that it does not read. Only the `conv_width - 1` latest rows count, and none before 0.
    conv: Tensor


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
        self.windows, self.slots, position_elements = _group_layers(spec, max_context)
        self.hidden_offset = position_elements * self.page_size
        self.page_elements = self.hidden_offset + spec.has_mtp * HIDDEN_ROWS * spec.hidden_size
        self.page_bytes = self.page_elements * dtype.itemsize
        self.max_pages = None if max_bytes is None else max_bytes // self.page_bytes
        self._known_to_fit = 0

        # A recurrent state is one tensor too. Its layers' offsets are in elements, and multiples of 16.
        self.state_dtype, self.state_elements = torch.promote_types(dtype, torch.float32), 0
        self.state_offsets: dict[int, int] = {}
        for index, mixer in spec.recurrent_layers.items():
            self.state_offsets[index] = self.state_elements
            self.state_elements += (
                cdiv(mixer.matrix_elements + mixer.conv_width * mixer.conv_channels, 16) * 16
            )
        self.state_pages = cdiv(self.state_elements * self.state_dtype.itemsize, self.page_bytes)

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
        return self._empty(self.page_elements, self.dtype)

    def allocate_state(self) -> Tensor:
        return self._empty(self.state_elements, self.state_dtype)

    def copy_state(self, source: Tensor, target: Tensor) -> None:
        target.copy_(source)

    def layer_view(self, page: Tensor, layer_index: int) -> Tensor:
        spec, offset = self.spec.kv_layers[layer_index], self.slots[layer_index].offset * self.page_size
        shape = (2, spec.num_kv_heads, self.page_size, spec.head_dim)
        return page[offset : offset + 2 * self.page_size * spec.kv_size].view(shape)

    def hidden_view(self, page: Tensor) -> Tensor:
        """For an MTP head: the final hidden states of the latest decoded positions, p in row p % HIDDEN_ROWS.

        A verifying step stores all its positions', so the last accepted one's is there, whichever it is.
        """
        return page[self.hidden_offset :].view(HIDDEN_ROWS, -1)

    def state_view(self, state: Tensor, layer_index: int) -> LayerState:
        spec, own = self.spec.recurrent_layers[layer_index], state[self.state_offsets[layer_index] :]
        conv = own[spec.matrix_elements :][: spec.conv_width * spec.conv_channels]
        return LayerState(own[: spec.matrix_elements], conv.view(spec.conv_width, -1))

    def _empty(self, size: int, dtype: torch.dtype) -> Tensor:
        with contextlib.suppress(MemoryError), memory.oom_as_memory_error(self.device, "generating"):
            return torch.empty(size, dtype=dtype, device=self.device)
        self._known_to_fit = 0
        raise MemoryError


def _group_layers(spec: ModelSpec, max_context: int) -> tuple[tuple[int, ...], dict[int, LayerSlot], int]:
    """Each group's window, each layer's slot, and a page's elements per position, which all groups share."""
    by_window = defaultdict[int, dict[int, int]](dict)
    for index, mixer in spec.kv_layers.items():
        by_window[MAX_POSITIONS if mixer.window >= max_context else mixer.window][index] = 2 * mixer.kv_size
    smallest_total = min(sum(sizes.values()) for sizes in by_window.values())
    capacity = max(smallest_total, *(2 * mixer.kv_size for mixer in spec.kv_layers.values()))
    windows, slots = list[int](), {}
    for window, sizes in by_window.items():
        offset = capacity
        for index, size in sizes.items():
            if offset + size > capacity:
                windows.append(window)
                offset = 0
            slots[index] = LayerSlot(len(windows) - 1, offset)
            offset += size
    return tuple(windows), slots, capacity
