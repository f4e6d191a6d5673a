"""Checkpoint files as read-only memory. Linux refuses a writable mapping that is larger than its RAM."""

import mmap
import warnings
import weakref
from typing import Any

import numpy as np
import torch
from torch import Tensor

_mappings: "weakref.WeakSet[mmap.mmap]" = weakref.WeakSet()


def track(file: np.memmap[Any, Any]) -> None:
    assert isinstance(file.base, mmap.mmap)
    _mappings.add(file.base)


def as_tensor(array: np.ndarray) -> Tensor:
    """Without a copy. It must never be written to."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "The given NumPy array is not writable")
        return torch.from_numpy(array)


def release_pages() -> None:
    """What has been read of the tracked files stops counting as our memory. It can still be read again."""
    if hasattr(mmap, "MADV_DONTNEED"):
        for mapping in list(_mappings):
            mapping.madvise(mmap.MADV_DONTNEED)
