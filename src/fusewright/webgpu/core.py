"""What every op is built on: the device and its queue, argument checks, allocation and shader dispatch."""

import contextlib
import math
import struct
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NoReturn

from fusewright.runtime.checks import Checks
from fusewright.runtime.layout import cdiv
from fusewright.webgpu.adapters import find_adapter
from fusewright.webgpu.dispatch import Dispatch
from fusewright.webgpu.limits import MAX_GRID, UNIFORM_SLOT_BYTES, Limits
from fusewright.webgpu.queue import MAX_WORK, Plan, Queue
from fusewright.webgpu.source import Binding, render
from fusewright.webgpu.tensor import FLOATS, ITEM_BYTES, Shape, Tensor, coalesce_dims, contiguous_strides

MAX_DIMS = 8
UNROLL = 32  # iterations of a GEMM's K loop
FLOPS_PER_BYTE = 20  # of a typical GPU, to estimate how long a dispatch takes
_NAN_BITS = 0x7FC00000
_FLOAT32_OVERFLOW = 2.0**128 - 2.0**103  # the least that rounds to infinity, which `struct` refuses to do

Tensors = Mapping[str, Tensor | None]


class Core:
    def __init__(self, adapter: str | None = None, *, baseline: bool = False) -> None:
        if not isinstance(adapter, (str, type(None))):
            Checks("ComputeEngine").fail("adapter", "be part of an adapter's name", repr(adapter), TypeError)
        self.adapter = find_adapter(adapter)
        from fusewright.webgpu.device import open_device  # imports wgpu

        self._device = open_device(self.adapter, bool(baseline))
        self.limits, self.queue = self._device.limits, Queue(self._device)

    def record(self) -> contextlib.AbstractContextManager[Plan]:
        """Record a `Plan`: the calls inside `with engine.record() as plan:` run only at each `plan()`."""
        return self.queue.record()

    def synchronize(self) -> None:
        """Wait for the work queued so far."""
        self._device.wait(self.queue.submit())

    def release_memory(self) -> None:
        """Return the buffers that no tensor uses to the driver."""
        self.queue.release()

    @property
    def reserved_bytes(self) -> int:
        """The size of the engine's buffers, allocated or free, without those that plans own."""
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
        dtypes: Sequence[str] | None = FLOATS, least_dims: int = 0, in_parts: bool = False,
    ) -> None:  # fmt: skip
        """Raise unless `value` is a tensor of this engine with this shape and one of these dtypes.

        A string in `shape` matches any size. `in_parts` also accepts a matrix that is split across bindings.
        """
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
        if value.parts and not in_parts:
            fail_too_large(self.limits, op, name, value.nbytes)

    def empty(self, shape: Shape, dtype: str = "float32", op: str = "empty") -> Tensor:
        """Return an uninitialised tensor."""
        if len(shape) > MAX_DIMS or max(shape, default=0) >= 2**31:
            Checks(op).fail("the result", f"have at most {MAX_DIMS} dimensions, each under 2³¹", list(shape))
        if (nbytes := math.prod(shape) * ITEM_BYTES[dtype]) > self.limits.binding_bytes:
            fail_too_large(self.limits, op, "the result", nbytes)
        return Tensor(self, tuple(shape), dtype, self.queue.allocate(nbytes))

    def gather(self, src: Tensor, shape: Shape, strides: Sequence[int], start: int = 0) -> Tensor:
        """Return a contiguous copy of a strided view of `src`. Low level: nothing is checked."""
        out = self.empty(shape, src.dtype)
        dims = [(size, stride) for size, (stride,) in coalesce_dims(shape, strides)]
        strided_copy(self, src, start, dims, out, 0, out.size)
        return out

    def permuted(self, x: Tensor, order: Sequence[int]) -> Tensor:
        """Return a copy of `x` with its dimensions in this order. Low level: nothing is checked."""
        strides = contiguous_strides(x.shape)
        return self.gather(x, tuple(x.shape[i] for i in order), [strides[i] for i in order])

    def run(
        self, shader: str, groups: int, reads: Tensors, writes: Tensors, numbers: Mapping[str, float], *,
        flops: float = 0, THREADS: int = 256, **constants: Any,
    ) -> None:  # fmt: skip
        """Queue `groups` workgroups of a shader, compiling it on first use. Low level: nothing is checked.

        `numbers` are its uniforms: ints become i32, and floats f32. Tensors that are None are not bound.

        WebGPU rejects one buffer under two bindings if either is writable. So an input that aliases an
        output is read through the output's binding, and the shader must bind both with the same type.
        """
        if not groups:
            return
        bindings: dict[str, Binding] = {}
        storages, nbytes = list[Any](), 0
        for name, tensor in (*writes.items(), *reads.items()):
            if tensor is not None:
                alias = next(
                    (b for b in bindings.values() if b.writable and storages[b.number - 1] is tensor.storage),
                    None,
                )
                if alias is None:
                    storages.append(tensor.storage)
                bindings[name] = alias or Binding(len(storages), tensor.dtype, name in writes, name)
                nbytes += tensor.nbytes
        type_codes = "".join(["f" if isinstance(value, float) else "i" for value in numbers.values()])
        key = (shader, THREADS, type_codes, *bindings.items(), *constants.items(), *numbers)
        if (pipeline := self._device.pipelines.get(key)) is None:
            uniform_types = {name: f"{code}32" for name, code in zip(numbers, type_codes, strict=True)}
            constants |= {"THREADS": THREADS, "SUBGROUPS": self.limits.subgroups}
            constants["UNROLL"] = 2 if self.adapter.is_software else UNROLL  # lavapipe would take minutes
            writable = tuple(b.writable for name, b in bindings.items() if b.variable == name)
            pipeline = self._device.pipelines[key] = self._device.compile(
                shader, render(shader, bindings, uniform_types, constants), writable
            )

        values = [v * math.inf if abs(v) >= _FLOAT32_OVERFLOW else v for v in numbers.values()]
        work = flops + nbytes * FLOPS_PER_BYTE
        groups_per_dispatch, dispatches = cdiv(groups, max(math.ceil(work / MAX_WORK), 1)), []
        with self.queue.lock:
            bind_group = self.queue.bind(pipeline, storages)
            for first in range(0, groups, groups_per_dispatch):
                count = min(groups_per_dispatch, groups - first)
                grid_x = cdiv(count, grid_y := cdiv(count, MAX_GRID))
                packed = struct.pack(f"<iiiI{type_codes}", first, first + count, grid_x, _NAN_BITS, *values)
                uniforms = packed.ljust(UNIFORM_SLOT_BYTES, b"\0")
                dispatches.append(
                    Dispatch(pipeline, bind_group, (grid_x, grid_y), uniforms, work * count / groups)
                )
            self.queue.extend(dispatches)
            self.queue.mark_written([x.storage for x in writes.values() if x and x.storage])
        if (observer := self.queue.thread.observer) is not None:
            observer.observe(shader, reads, writes)


def fail_too_large(limits: Limits, op: str, name: str, nbytes: int) -> NoReturn:
    expected = f"fit this device's {limits.binding_bytes / 2**20:,.0f} MiB a binding"
    Checks(op).fail(name, f"{expected} (only weights are split)", f"{nbytes / 2**20:,.1f} MiB")


def strided_copy(
    core: Core, src: Tensor, src_offset: int, dims: list[tuple[int, int]], dst: Tensor, dst_offset: int,
    count: int,
) -> None:  # fmt: skip
    """Copy `count` elements into a contiguous range of `dst`. `dims` is `(size, stride)`, innermost first."""
    per_vector, per_word = 16 // ITEM_BYTES[src.dtype], 4 // ITEM_BYTES[src.dtype]
    (inner_size, inner_stride), *outer = dims or [(1, 1)]
    vectorized = inner_stride == 1 and not any(
        n % per_vector for n in (src_offset, dst_offset, inner_size, *[stride for _, stride in outer])
    )
    if vectorized:
        src_offset, dst_offset = src_offset // per_vector, dst_offset // per_vector
        count, per_word = count // per_vector, 1
        dims = [(inner_size // per_vector, 1), *[(size, stride // per_vector) for size, stride in outer]]
    uniforms = {"src_offset": src_offset, "dst_offset": dst_offset, "count": count}
    for i, (size, stride) in enumerate(dims):
        uniforms |= {f"size{i}": size, f"stride{i}": stride}
    words = cdiv(dst_offset + count, per_word) - dst_offset // per_word if count else 0
    core.run(
        "strided_copy",
        cdiv(words, 256),
        {"src": src},
        {"dst": dst},
        uniforms,
        DIMS=len(dims),
        PER_WORD=per_word,
        WORD="vec4u" if vectorized else "u32",
    )
