"""Watches the addresses that kernels use in Triton's interpreter.

A launch fails if it touches memory outside its tensors, or if one block writes what another reads or
writes. Shared memory, and the threads within a block, exist only on a GPU.
"""

import gc
import weakref

import numpy as np
import torch
from triton.runtime.interpreter import InterpreterBuilder, interpreter_builder

from fusewright.runtime.launch import Launch

TENSOR_TYPES = {torch.Tensor, torch.nn.Parameter}
ONCE_LISTED = weakref.WeakValueDictionary()  # the living tensors that a table has named


class Fault(AssertionError):
    pass


def watch(patch):
    """From now on, until the `MonkeyPatch` is undone."""
    current = None
    launch, load, store, swap, update = (
        Launch.through_triton,
        InterpreterBuilder.create_masked_load,
        InterpreterBuilder.create_masked_store,
        InterpreterBuilder.create_atomic_cas,
        InterpreterBuilder.create_atomic_rmw,
    )

    def watched_launch(self, tensors):
        nonlocal current
        current = Accesses(self.kernel.fn.__name__, tensors)
        launch(self, tensors)
        current.check_order()
        current = None  # or it would keep the tensors alive

    def watched_load(self, pointers, mask, other, *hints, **named_hints):
        is_volatile = hints[-1] if hints else named_hints["is_volatile"]  # the others vary with the version
        current.note(pointers, mask.data, None if is_volatile else current.reads)
        return load(self, pointers, mask, other, *hints, **named_hints)

    def watched_store(self, pointers, values, mask, *hints):
        current.note(pointers, mask.data, current.writes)
        return store(self, pointers, values, mask, *hints)

    def watched_swap(self, pointers, *rest):
        current.note(pointers, True, None)
        return swap(self, pointers, *rest)

    def watched_update(self, operation, pointers, values, mask, order, scope):
        current.note(pointers, mask.data, None)
        if order.name == "ACQUIRE_RELEASE":
            current.synchronised = self.grid_idx
        return update(self, operation, pointers, values, mask, order, scope)

    patch.setattr(Launch, "through_triton", watched_launch)
    patch.setattr(InterpreterBuilder, "create_masked_load", watched_load)
    patch.setattr(InterpreterBuilder, "create_masked_store", watched_store)
    patch.setattr(InterpreterBuilder, "create_atomic_cas", watched_swap)
    patch.setattr(InterpreterBuilder, "create_atomic_rmw", watched_update)


class Accesses:
    """Those of one launch."""

    def __init__(self, kernel, arguments):
        self.kernel, self.tensors = kernel, list(tensors_in(arguments))
        self.extents = [extent(tensor) for tensor in self.tensors]
        self.reads, self.writes = [], []  # of (block, addresses, lowest, highest)
        self.synchronised = None  # a block past an atomic that orders it after those before it

    def note(self, pointers, mask, log):
        addresses = pointers.data[np.broadcast_to(mask, pointers.data.shape)]
        if not addresses.size:
            return
        size = max(pointers.get_element_ty().primitive_bitwidth // 8, 1)
        low, high = int(addresses.min()), int(addresses.max())
        if not self._holds(low, high + size):
            self._follow_tables(addresses, size)
        if log is not None and (block := interpreter_builder.grid_idx) != self.synchronised:
            log.append((block, addresses, low, high))

    def _holds(self, low, end):
        return any(start <= low and end <= stop for start, stop in self.extents)

    def _follow_tables(self, addresses, size):
        """A kernel may also use the tensors whose addresses it finds in an int64 argument."""
        if self._holds_each(addresses, size):
            return
        tables = [tensor.flatten().tolist() for tensor in self.tensors if tensor.dtype == torch.int64]
        listed = set().union(*tables) - {extent(tensor)[0] for tensor in self.tensors}
        for objects in places_of_tensors():
            for x in [x for x in objects if type(x) in TENSOR_TYPES]:
                if x.layout == torch.strided and x.data_ptr() in listed:
                    self.extents.append(extent(x))
                    ONCE_LISTED[id(x)] = x
            if self._holds_each(addresses, size):
                return
        raise Fault(f"{self.kernel}, block {interpreter_builder.grid_idx}, leaves its tensors")

    def _holds_each(self, addresses, size):
        inside = [(start <= addresses) & (addresses <= stop - size) for start, stop in self.extents]
        return np.any(inside, axis=0).all()

    def check_order(self):
        if len({block for block, *_ in self.reads + self.writes}) < 2 or not self.writes:
            return
        numbers = {block: number for number, (block, *_) in enumerate(self.writes)}
        written = np.concatenate([addresses for _, addresses, *_ in self.writes])
        writers = np.concatenate([np.full(len(entry[1]), numbers[entry[0]]) for entry in self.writes])
        order = written.argsort()
        written, writers = written[order], writers[order]
        for verb, log in (("writes", self.writes), ("reads", self.reads)):
            for block, addresses, low, high in log:
                if written.searchsorted(np.uint64(low)) == written.searchsorted(np.uint64(high), "right"):
                    continue
                places = written.searchsorted(addresses).clip(max=len(written) - 1)
                if ((written[places] == addresses) & (writers[places] != numbers.get(block))).any():
                    raise Fault(f"{self.kernel}, block {block}, {verb} what another block writes")


def places_of_tensors():
    """The likeliest first, as the whole heap is slow to search."""
    yield list(ONCE_LISTED.values())
    for generation in (0, 1, None):
        yield gc.get_objects(generation)


def tensors_in(arguments):
    for argument in arguments:
        if isinstance(argument, tuple):
            yield from tensors_in(argument)
        elif argument is not None:
            yield argument if isinstance(argument, torch.Tensor) else argument.base  # of a descriptor


def extent(x):
    """From its first byte to just past its last."""
    last = sum((size - 1) * stride for size, stride in zip(x.shape, x.stride(), strict=True))
    return x.data_ptr(), x.data_ptr() + (last + 1) * x.element_size() * (x.numel() > 0)
