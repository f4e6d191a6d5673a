"""Tensors on a WebGPU device. All are contiguous."""

import math
import operator
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from fusewright.runtime.checks import Checks
from fusewright.webgpu.memory import Storage

if TYPE_CHECKING:
    from fusewright.webgpu.data import Data

ITEM_BYTES = {"float32": 4, "float16": 2, "bfloat16": 2, "int32": 4, "uint8": 1, "bool": 1}
FLOATS = ("float32", "float16", "bfloat16")

Shape = tuple[int, ...]


class Tensor:
    """Made by `ComputeEngine.tensor` and the engine's other methods. `dtype` is a name, such as "float32".

    A matrix too large for one binding has no storage of its own, but `parts` that each hold some rows.
    The generator's quantised matrices have a `Layout` for their dtype, and serve as weights only.
    """

    __slots__ = ("dtype", "engine", "parts", "shape", "size", "storage")

    def __init__(
        self,
        engine: "Data",
        shape: Shape,
        dtype: Any,
        storage: Storage | None,
        parts: Sequence["Tensor"] = (),
    ) -> None:
        self.engine, self.shape, self.dtype, self.storage, self.parts = engine, shape, dtype, storage, parts
        self.size = math.prod(shape)

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def nbytes(self) -> int:
        return self.size * ITEM_BYTES[self.dtype] if self.is_plain else 4 * self.shape[0] * self.dtype.words

    @property
    def is_plain(self) -> bool:
        return isinstance(self.dtype, str)

    def pieces(self) -> list[tuple[int, "Tensor"]]:
        """Each part with its first row, or else the tensor itself."""
        step = self.parts[0].shape[0] if self.parts else 0
        return [(i * step, part) for i, part in enumerate(self.parts or [self])]

    def numpy(self) -> np.ndarray:
        """Wait for the work queued so far, and copy to the host. bfloat16 comes back as float32."""
        return self.numpy_later()()

    def numpy_later(self) -> Callable[[], np.ndarray]:
        """Take the copy now without waiting. The returned function waits for it, and not for later work."""
        if self.storage is None:
            reads = [part.numpy_later() for part in self.parts]
            return lambda: np.concatenate([read() for read in reads])
        read, shape, dtype = self.engine.queue.read_later(self.storage, self.nbytes), self.shape, self.dtype

        def wait() -> np.ndarray:
            stored = np.frombuffer(read(), "uint16" if dtype == "bfloat16" else dtype, math.prod(shape))
            if dtype == "bfloat16":
                stored = (stored.astype("uint32") << 16).view("float32")
            return stored.reshape(shape)

        return wait

    def item(self) -> Any:
        if self.size != 1:
            Checks("item").fail("the tensor", "have one element", list(self.shape))
        return self.numpy().item()

    def reshape(self, *shape: Any) -> "Tensor":
        """The same memory under another shape, in which one size may be -1."""
        sizes = _integers("reshape", "shape", shape)
        known = math.prod(size for size in sizes if size != -1)
        full = tuple(self.size // known if size == -1 and known > 0 else size for size in sizes)
        if math.prod(full) != self.size or min(full, default=0) < 0 or sizes.count(-1) > 1:
            Checks("reshape").fail(
                "shape", f"hold the {self.size} elements of {list(self.shape)}", list(sizes)
            )
        self.engine.check("reshape", "the tensor", self, dtypes=None)
        return Tensor(self.engine, full, self.dtype, self.storage)

    def permute(self, *dims: Any) -> "Tensor":
        """A copy with its dimensions in this order."""
        order = [dim + self.ndim if dim < 0 else dim for dim in _integers("permute", "dims", dims)]
        if sorted(order) != list(range(self.ndim)):
            Checks("permute").fail("dims", f"name each of the {self.ndim} dimensions once", order)
        self.engine.check("permute", "the tensor", self, dtypes=None)
        strides = strides_of(self.shape)
        return self.engine.gather(self, tuple(self.shape[i] for i in order), [strides[i] for i in order])

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.asarray(self.numpy(), dtype)

    def __repr__(self) -> str:
        return f"webgpu.Tensor({list(self.shape)}, {self.dtype})"


def strides_of(shape: Shape, within: Shape | None = None) -> list[int]:
    """Contiguous strides, as seen when broadcast to `within`: 0 for a dimension of size 1."""
    strides = [0 if size == 1 else math.prod(shape[i + 1 :]) for i, size in enumerate(shape)]
    return [0] * (len(within or shape) - len(shape)) + strides


def merged(shape: Shape, *strides: Sequence[int]) -> list[tuple[int, ...]]:
    """`(size, *strides)` for each dimension, innermost first, joining those that all walk evenly."""
    dims: list[tuple[int, ...]] = []
    for size, *steps in reversed([dim for dim in zip(shape, *strides, strict=True) if dim[0] != 1]):
        if dims and all(step == inner * dims[-1][0] for step, inner in zip(steps, dims[-1][1:], strict=True)):
            dims[-1] = (dims[-1][0] * size, *dims[-1][1:])
        else:
            dims.append((size, *steps))
    return dims


def _integers(owner: str, name: str, given: tuple[Any, ...]) -> Shape:
    values = given[0] if len(given) == 1 and isinstance(given[0], (tuple, list)) else given
    try:
        return tuple(map(operator.index, values))
    except TypeError:
        Checks(owner).fail(name, "be integers", values, TypeError)
