"""Getting data to the device, and moving it there."""

import math
import operator
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from fusewright.runtime.checks import Checks
from fusewright.runtime.layout import cdiv
from fusewright.webgpu.core import MAX_DIMS, Core
from fusewright.webgpu.tensor import ITEM_BYTES, Shape, Tensor, merged


class Data(Core):
    def tensor(self, data: Any, dtype: Any = None) -> Tensor:
        """Copy a NumPy array, a PyTorch tensor or nested lists to the device.

        Unless `dtype` is given, float64 becomes float32, and other integers than uint8 become int32.
        """
        shape, name, raw = _stored("tensor", data, dtype)
        if len(shape) > MAX_DIMS:
            Checks("tensor").fail("data", f"have at most {MAX_DIMS} dimensions", list(shape))
        return self.upload(shape, name, raw)

    def upload(self, shape: Shape, dtype: Any, raw: np.ndarray) -> Tensor:
        """From its bytes. A matrix too large for one binding is split into parts."""
        if raw.size <= self.limits.binding_bytes:
            with self.queue.lock:
                storage = self.queue.pool.take(raw.size, exact=True)
                self.queue.write(storage, 0, _words(raw))
            return Tensor(self, shape, dtype, storage)
        if len(shape) != 2 or not (step := self.limits.binding_bytes // (raw.size // shape[0]) // 4 * 4):
            self._too_large("tensor", "data", raw.size)
        pieces = np.split(raw.reshape(shape[0], -1), range(step, shape[0], step))
        parts = [self.upload((len(piece), shape[1]), dtype, piece.ravel()) for piece in pieces]
        return Tensor(self, shape, dtype, None, parts)

    def write(self, dst: Tensor, data: Any, offset: int = 0) -> None:
        """Overwrite `dst`, from element `offset` on, with data from the host: the next input of a plan."""
        self.check("write", "dst", dst, dtypes=None)
        shape, _, raw = _stored("write", data, dst.dtype)
        _check_fits("write", "data", math.prod(shape), dst, offset)
        if self.queue.recording is not None:
            raise RuntimeError("write: it cannot be recorded; call it before each run of the plan")
        if (start := offset * ITEM_BYTES[dst.dtype]) % 4 or raw.size % 4:
            return self.copy(self.upload(shape, dst.dtype, raw), dst, offset)
        assert dst.storage is not None
        self.queue.write(dst.storage, start, _words(raw))

    def zeros(self, shape: int | Sequence[int], dtype: Any = "float32") -> Tensor:
        sizes = tuple(shape) if isinstance(shape, (tuple, list)) else (shape,)
        for size in sizes:
            Checks("zeros").integer("shape", size, 0)
        out = self.empty(tuple(map(operator.index, sizes)), _dtype_name("zeros", dtype), "zeros")
        self.run("clear", cdiv(out.nbytes, 16 * 256), {}, {"out": out}, {"count": cdiv(out.nbytes, 16)})
        return out

    def copy(self, src: Tensor, dst: Tensor, offset: int = 0) -> None:
        """Write all of `src` into `dst`, from element `offset` on. Their shapes do not matter."""
        self.check("copy", "src", src, dtypes=None)
        self.check("copy", "dst", dst, dtypes=(src.dtype,))
        _check_fits("copy", "src", src.size, dst, offset)
        if src.storage is not dst.storage:
            self._move(src, 0, [(src.size, 1)], dst, int(offset), src.size)

    def gather(self, src: Tensor, shape: Shape, strides: Sequence[int], start: int = 0) -> Tensor:
        """A contiguous copy of a strided view."""
        out = self.empty(shape, src.dtype)
        self._move(src, start, merged(shape, strides), out, 0, out.size)
        return out

    def _move(
        self, src: Tensor, start: int, dims: list[tuple[int, ...]], dst: Tensor, offset: int, count: int
    ) -> None:
        per_vector, per_word = 16 // ITEM_BYTES[src.dtype], 4 // ITEM_BYTES[src.dtype]
        (run, step), *outer = dims or [(1, 1)]
        vectors = step == 1 and not any(
            n % per_vector for n in (start, offset, run, *[dim[1] for dim in outer])
        )
        if vectors:
            start, offset, count, per_word = start // per_vector, offset // per_vector, count // per_vector, 1
            dims = [(run // per_vector, 1), *[(size, stride // per_vector) for size, stride in outer]]
        numbers = {"start": start, "offset": offset, "count": count}
        for i, (size, stride) in enumerate(dims):
            numbers |= {f"size{i}": size, f"stride{i}": stride}
        words = cdiv(offset + count, per_word) - offset // per_word if count else 0
        self.run(
            "move",
            cdiv(words, 256),
            {"src": src},
            {"dst": dst},
            numbers,
            DIMS=len(dims),
            PER_WORD=per_word,
            WORD="vec4u" if vectors else "u32",
        )


def _check_fits(op: str, name: str, count: int, dst: Tensor, offset: Any) -> None:
    Checks(op).integer("offset", offset, 0)
    if offset + count > dst.size:
        Checks(op).fail(name, f"fit the {dst.size} elements of dst", f"{count} elements at offset {offset}")


def _dtype_name(op: str, dtype: Any) -> str:
    name = str(dtype).removeprefix("torch.")
    if isinstance(dtype, type) and issubclass(dtype, (np.generic, bool)):
        name = np.dtype(dtype).name
    if name not in ITEM_BYTES:
        Checks(op).fail("dtype", f"be one of {', '.join(ITEM_BYTES)}", name, TypeError)
    return name


def _stored(op: str, data: Any, dtype: Any) -> tuple[Shape, str, np.ndarray]:
    """The shape, dtype and bytes that `data` has on the device."""
    wanted = None if dtype is None else _dtype_name(op, dtype)
    if isinstance(data, torch.Tensor):
        data = data.detach().cpu()
        if data.dtype == torch.bfloat16:
            wanted = wanted or "bfloat16"
            data = data if wanted == "bfloat16" else data.float()
    if not (isinstance(data, torch.Tensor) and wanted == "bfloat16"):
        data = np.asarray(data.numpy() if isinstance(data, torch.Tensor) else data)
        if data.dtype.name == "bfloat16":  # of the ml_dtypes package
            data, wanted = data.astype("float32"), wanted or "bfloat16"
        if data.dtype.kind not in "fiub":
            Checks(op).fail("data", "hold real numbers or booleans", data.dtype, TypeError)
        wanted = wanted or (
            data.dtype.name
            if data.dtype.name in ITEM_BYTES
            else "float32"
            if data.dtype.kind == "f"
            else "int32"
        )
        if wanted in ("int32", "uint8") and data.dtype.name != wanted and data.size:
            bounds = np.iinfo(wanted)
            if not bounds.min <= data.min().item() <= data.max().item() <= bounds.max or (data % 1).any():
                Checks(op).fail(
                    "data", f"be whole numbers that fit {wanted}", f"{data.min()} to {data.max()}"
                )
        if wanted != "bfloat16":
            return data.shape, wanted, np.ascontiguousarray(data, wanted).reshape(-1).view("uint8")
        data = torch.from_numpy(np.array(data, "float32"))
    halves = data.to(torch.bfloat16).contiguous().view(torch.int16).numpy()
    return tuple(data.shape), "bfloat16", halves.reshape(-1).view("uint8")


def _words(raw: np.ndarray) -> memoryview:
    return (np.pad(raw, (0, -raw.size % 4)) if raw.size % 4 else raw).data
