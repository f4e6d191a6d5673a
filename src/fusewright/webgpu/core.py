"""What every method of the engine is built on: checks, fresh tensors, and running a shader."""

import contextlib
import math
import struct
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from fusewright.runtime.checks import Checks
from fusewright.runtime.layout import cdiv
from fusewright.webgpu.adapters import find_adapter
from fusewright.webgpu.limits import MAX_GRID, SLOT
from fusewright.webgpu.queue import MAX_WORK, Plan, Queue
from fusewright.webgpu.source import Binding, source
from fusewright.webgpu.tensor import FLOATS, ITEM_BYTES, Shape, Tensor

MAX_DIMS = 8
UNROLL = 32  # steps of a product's inner loop
FLOPS_PER_BYTE = 20  # of a typical GPU, for judging how long a dispatch takes
_NAN, _LARGEST = 0x7FC00000, 3.4028234e38

Tensors = Mapping[str, Tensor | None]


class Core:
    def __init__(self, adapter: str | None = None, *, baseline: bool = False) -> None:
        if not isinstance(adapter, (str, type(None))):
            Checks("ComputeEngine").fail("adapter", "be part of an adapter's name", repr(adapter), TypeError)
        self.adapter = find_adapter(adapter)
        from fusewright.webgpu import device  # imports wgpu

        self._device, self._dispatch = device.open_device(self.adapter, bool(baseline)), device.Dispatch
        self.limits, self.queue = self._device.limits, Queue(self._device)

    def record(self) -> contextlib.AbstractContextManager[Plan]:
        """`with engine.record() as plan:` keeps the calls inside it and does not run them. `plan()` does."""
        return self.queue.record()

    def synchronize(self) -> None:
        """Wait for the work queued so far."""
        self._device.wait(self.queue.submit())

    def release_memory(self) -> None:
        """Give the buffers that no tensor uses back to the driver."""
        self.queue.release()

    @property
    def reserved_bytes(self) -> int:
        """Of the engine's buffers, in use or idle, outside plans."""
        return self.queue.pool.reserved

    @contextlib.contextmanager
    def watched(self) -> Iterator[list[str]]:
        """Collect the names of the shaders that are queued inside the block."""
        names: list[str] = []
        self.queue.watchers.append(names)
        try:
            yield names
        finally:
            self.queue.watchers[:] = [other for other in self.queue.watchers if other is not names]

    def check(
        self, op: str, name: str, value: Any, shape: Sequence[int | str] | None = None, *,
        dtypes: Sequence[str] | None = FLOATS, least_dims: int = 0, decomposition: bool = False,
    ) -> None:  # fmt: skip
        """A tensor of this engine. Strings in `shape` stand for free sizes."""
        if not isinstance(value, Tensor):
            Checks(op).fail(name, "be a tensor made by engine.tensor", type(value).__name__, TypeError)
        if value.engine.queue is not self.queue:
            Checks(op).fail(name, "belong to this engine", "a tensor of another")
        if dtypes is not None and value.dtype not in dtypes:
            Checks(op).fail(name, f"be {' or '.join(dtypes)}", value.dtype, TypeError)
        if value.ndim < least_dims:
            Checks(op).fail(
                name, f"have at least {least_dims} dimension{'s' * (least_dims > 1)}", list(value.shape)
            )
        if shape is not None and value.shape != shape:
            Checks(op).shape(name, value.shape, shape)
        if value.parts and not decomposition:
            self._too_large(op, name, value.nbytes)

    def _too_large(self, op: str, name: str, size: int) -> None:
        limit = f"fit this device's {self.limits.binding_bytes / 2**20:,.0f} MiB a binding"
        Checks(op).fail(name, f"{limit} (only weights are split)", f"{size / 2**20:,.1f} MiB")

    def empty(self, shape: Shape, dtype: str = "float32", op: str = "empty") -> Tensor:
        """A tensor that holds garbage."""
        if len(shape) > MAX_DIMS or max(shape, default=0) >= 2**31:
            Checks(op).fail("the result", f"have at most {MAX_DIMS} dimensions, each under 2³¹", list(shape))
        if (size := math.prod(shape) * ITEM_BYTES[dtype]) > self.limits.binding_bytes:
            self._too_large(op, "the result", size)
        return Tensor(self, tuple(shape), dtype, self.queue.allocate(size))  # type: ignore[arg-type]

    def run(
        self, shader: str, groups: int, reads: Tensors, writes: Tensors, numbers: Mapping[str, float], *,
        flops: float = 0, THREADS: int = 256, **constants: Any,
    ) -> None:  # fmt: skip
        """Queue `groups` workgroups of a shader. Tensors that are None are left out, and ints become i32.

        WebGPU refuses one buffer under two bindings if either is written. So an input that is also an
        output is read through the output's binding, and the shader must bind the two alike.
        """
        if not groups:
            return
        bound: dict[str, Binding] = {}
        storages, size = list[Any](), 0
        for name, tensor in (*writes.items(), *reads.items()):
            if tensor is not None:
                twin = next(
                    (b for b in bound.values() if b.written and storages[b.number - 1] is tensor.storage),
                    None,
                )
                if twin is None:
                    storages.append(tensor.storage)
                bound[name] = twin or Binding(len(storages), tensor.dtype, name in writes, name)
                size += tensor.nbytes
        kinds = "".join(["f" if isinstance(value, float) else "i" for value in numbers.values()])
        key = (shader, THREADS, kinds, *bound.items(), *constants.items(), *numbers)
        if (pipeline := self._device.pipelines.get(key)) is None:
            types = {name: f"{kind}32" for name, kind in zip(numbers, kinds, strict=True)}
            constants |= {"THREADS": THREADS, "SUBGROUPS": self.limits.subgroups}
            constants["UNROLL"] = 2 if self.adapter.is_software else UNROLL  # lavapipe would take minutes
            written = tuple(binding.written for name, binding in bound.items() if binding.variable == name)
            pipeline = self._device.pipelines[key] = self._device.compile(
                shader, source(shader, bound, types, constants), written
            )

        values = [max(-_LARGEST, min(v, _LARGEST)) if isinstance(v, float) else v for v in numbers.values()]
        work = flops + size * FLOPS_PER_BYTE
        step, dispatches = cdiv(groups, max(math.ceil(work / MAX_WORK), 1)), []
        with self.queue.lock:
            group = self.queue.bind(pipeline, storages)
            for first in range(0, groups, step):
                count = min(step, groups - first)
                across = cdiv(count, down := cdiv(count, MAX_GRID))
                packed = struct.pack(f"<iiiI{kinds}", first, first + count, across, _NAN, *values)
                dispatches.append(
                    self._dispatch(
                        pipeline, group, (across, down), packed.ljust(SLOT, b"\0"), work * count / groups
                    )
                )
            self.queue.extend(dispatches)
