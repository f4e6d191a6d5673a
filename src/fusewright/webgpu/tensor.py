"""Tensors on a WebGPU device. All are contiguous."""

import math
import operator
from collections.abc import Callable, Sequence
from typing import Any, Protocol

import numpy as np

from fusewright.runtime.checks import Checks
from fusewright.webgpu.memory import Storage
from fusewright.webgpu.queue import Queue

ITEM_BYTES = {"float32": 4, "float16": 2, "bfloat16": 2, "int32": 4, "uint8": 1, "bool": 1}
FLOATS = ("float32", "float16", "bfloat16")

Shape = tuple[int, ...]


class Engine(Protocol):
    """What a tensor needs from the engine that owns it."""

    queue: Queue

    def check(self, op: str, name: str, value: Any, *, dtypes: Sequence[str] | None) -> None: ...

    def permuted(self, x: "Tensor", order: Sequence[int]) -> "Tensor": ...


class Tensor:
    """A contiguous array on a WebGPU device, made by `ComputeEngine.tensor` and the engine's other methods.

    `dtype` is a name, such as "float32".

    A matrix too large for one binding has no storage of its own: it is split by rows into `parts`.
    The generator's quantised matrices have a `Layout` for their dtype, and serve as weights only.
    """

    __slots__ = ("dtype", "engine", "parts", "shape", "size", "storage")

    def __init__(
        self,
        engine: Engine,
        shape: Shape,
        dtype: Any,
        storage: Storage | None,
        parts: Sequence["Tensor"] = (),
    ) -> None:
        self.engine, self.shape, self.dtype, self.storage, self.parts = engine, shape, dtype, storage, parts
        self.size = math.prod(shape)

    @property
    def ndim(self) -> int:
        """The number of dimensions."""
        return len(self.shape)

    @property
    def nbytes(self) -> int:
        """The size of its elements on the device, in bytes."""
        return self.size * ITEM_BYTES[self.dtype] if self.is_plain else 4 * self.shape[0] * self.dtype.words

    @property
    def is_plain(self) -> bool:
        """Whether it has an ordinary dtype. Only the generator's quantised matrices do not."""
        return isinstance(self.dtype, str)

    @property
    def version(self) -> int:
        """A count that grows with each write to its memory, also through a view or by a plan."""
        if self.storage is None:
            return sum(part.version for part in self.parts)
        return self.storage.version + self.storage.pool.version

    def pieces(self) -> list[tuple[int, "Tensor"]]:
        """Return `(first row, part)` for each part of a split matrix. Any other tensor is its only part."""
        rows_per_part = self.parts[0].shape[0] if self.parts else 0
        return [(i * rows_per_part, part) for i, part in enumerate(self.parts or [self])]

    def numpy(self) -> np.ndarray:
        """Wait for the work queued so far, and copy to the host. bfloat16 comes back as float32."""
        return self.numpy_later()()

    def numpy_later(self) -> Callable[[], np.ndarray]:
        """Start an asynchronous copy to the host. The returned function waits for it, not for later work."""
        if self.storage is None:
            reads = [part.numpy_later() for part in self.parts]
            return lambda: np.concatenate([read() for read in reads])
        read, shape, dtype = self.engine.queue.read_async(self.storage, self.nbytes), self.shape, self.dtype

        def wait() -> np.ndarray:
            stored = np.frombuffer(read(), "uint16" if dtype == "bfloat16" else dtype, math.prod(shape))
            if dtype == "bfloat16":
                stored = (stored.astype("uint32") << 16).view("float32")
            return stored.reshape(shape)

        return wait

    def item(self) -> Any:
        """Wait for the work queued so far, and return the only element as a Python number."""
        if self.size != 1:
            Checks("item").fail("the tensor", "have one element", list(self.shape))
        return self.numpy().item()

    def reshape(self, *shape: Any) -> "Tensor":
        """A view of the same memory with another shape, in which one size may be -1."""
        sizes = _parse_ints("reshape", "shape", shape)
        known = math.prod(size for size in sizes if size != -1)
        resolved = tuple(self.size // known if size == -1 and known > 0 else size for size in sizes)
        if math.prod(resolved) != self.size or min(resolved, default=0) < 0 or sizes.count(-1) > 1:
            Checks("reshape").fail(
                "shape", f"hold the {self.size} elements of {list(self.shape)}", list(sizes)
            )
        self.engine.check("reshape", "the tensor", self, dtypes=None)
        return Tensor(self.engine, resolved, self.dtype, self.storage)

    def permute(self, *dims: Any) -> "Tensor":
        """A copy with its dimensions in this order."""
        order = [dim + self.ndim if dim < 0 else dim for dim in _parse_ints("permute", "dims", dims)]
        if sorted(order) != list(range(self.ndim)):
            Checks("permute").fail("dims", f"name each of the {self.ndim} dimensions once", order)
        self.engine.check("permute", "the tensor", self, dtypes=None)
        return self.engine.permuted(self, order)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.asarray(self.numpy(), dtype)

    def __repr__(self) -> str:
        return f"webgpu.Tensor({list(self.shape)}, {self.dtype})"


def contiguous_strides(shape: Shape, broadcast_to: Shape | None = None) -> list[int]:
    """Row-major strides, with 0 for a dimension of size 1 and for each that `broadcast_to` adds."""
    strides = [0 if size == 1 else math.prod(shape[i + 1 :]) for i, size in enumerate(shape)]
    return [0] * (len(broadcast_to or shape) - len(shape)) + strides


def coalesce_dims(shape: Shape, *operand_strides: Sequence[int]) -> list[tuple[int, list[int]]]:
    """Merge adjacent dimensions that are contiguous in every operand, and drop those of size 1.

    Returns `(size, each operand's stride)` for each dimension, innermost first.
    """
    dims: list[tuple[int, list[int]]] = []
    for size, *strides in reversed(list(zip(shape, *operand_strides, strict=True))):
        if size == 1:
            continue
        if dims:
            inner_size, inner_strides = dims[-1]
            if strides == [stride * inner_size for stride in inner_strides]:
                dims[-1] = (inner_size * size, inner_strides)
                continue
        dims.append((size, strides))
    return dims


def _parse_ints(op: str, name: str, args: tuple[Any, ...]) -> Shape:
    values = args[0] if len(args) == 1 and isinstance(args[0], (tuple, list)) else args
    try:
        return tuple(map(operator.index, values))
    except TypeError:
        Checks(op).fail(name, "be integers", values, TypeError)
