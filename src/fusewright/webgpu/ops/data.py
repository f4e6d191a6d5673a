"""Creating tensors, uploading host data, and copying on the device."""

import math
import operator
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from fusewright.runtime.checks import Checks
from fusewright.runtime.layout import cdiv
from fusewright.webgpu.core import MAX_DIMS, Core, fail_too_large, strided_copy
from fusewright.webgpu.tensor import ITEM_BYTES, Shape, Tensor


def tensor(self: Core, data: Any, dtype: Any = None) -> Tensor:
    """Copy a NumPy array, a PyTorch tensor or nested lists to the device.

    Unless `dtype` is given, float64 becomes float32, and other integers than uint8 become int32.
    """
    shape, dtype_name, raw = _to_bytes("tensor", data, dtype)
    if len(shape) > MAX_DIMS:
        Checks("tensor").fail("data", f"have at most {MAX_DIMS} dimensions", list(shape))
    return upload(self, shape, dtype_name, raw)


def upload(self: Core, shape: Shape, dtype: Any, raw: np.ndarray) -> Tensor:
    """Make a tensor from its bytes. A matrix too large for one binding is split by rows into parts."""
    max_bytes = self.limits.binding_bytes
    if raw.size <= max_bytes:
        with self.queue.lock:
            storage = self.queue.pool.allocate(raw.size, exact=True)
            self.queue.write(storage, 0, _pad_to_words(raw))
        return Tensor(self, shape, dtype, storage)
    if len(shape) != 2 or not (rows_per_part := max_bytes // (raw.size // shape[0]) // 4 * 4):
        fail_too_large(self.limits, "tensor", "data", raw.size)
    rows, width = shape
    chunks = np.split(raw.reshape(rows, -1), range(rows_per_part, rows, rows_per_part))
    parts = [upload(self, (len(chunk), width), dtype, chunk.ravel()) for chunk in chunks]
    return Tensor(self, shape, dtype, None, parts)


def write(self: Core, dst: Tensor, data: Any, offset: int = 0) -> None:
    """Overwrite `dst`, from element `offset` on, with data from the host, such as a plan's next input."""
    self.check("write", "dst", dst, dtypes=None)
    shape, _, raw = _to_bytes("write", data, dst.dtype)
    _check_fits("write", "data", math.prod(shape), dst, offset)
    if self.queue.recording is not None:
        raise RuntimeError("write: it cannot be recorded; call it before each run of the plan")
    if (byte_offset := offset * ITEM_BYTES[dst.dtype]) % 4 or raw.size % 4:
        return copy(self, upload(self, shape, dst.dtype, raw), dst, offset)
    assert dst.storage is not None
    self.queue.write(dst.storage, byte_offset, _pad_to_words(raw))


def zeros(self: Core, shape: int | Sequence[int], dtype: Any = "float32") -> Tensor:
    """Return a tensor of zeros."""
    sizes = tuple(shape) if isinstance(shape, (tuple, list)) else (shape,)
    for size in sizes:
        Checks("zeros").integer("shape", size, 0)
    out = self.empty(tuple(map(operator.index, sizes)), _dtype_name("zeros", dtype), "zeros")
    self.run("clear", cdiv(out.nbytes, 16 * 256), {}, {"out": out}, {"count": cdiv(out.nbytes, 16)})
    return out


def copy(self: Core, src: Tensor, dst: Tensor, offset: int = 0) -> None:
    """Write all of `src` into `dst`, from element `offset` on. Their shapes do not matter."""
    self.check("copy", "src", src, dtypes=None)
    self.check("copy", "dst", dst, dtypes=(src.dtype,))
    _check_fits("copy", "src", src.size, dst, offset)
    if src.storage is not dst.storage:
        strided_copy(self, src, 0, [(src.size, 1)], dst, int(offset), src.size)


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


def _to_bytes(op: str, data: Any, dtype: Any) -> tuple[Shape, str, np.ndarray]:
    """The shape, dtype and bytes that `data` has on the device."""
    target = None if dtype is None else _dtype_name(op, dtype)
    if isinstance(data, torch.Tensor):
        data = data.detach().cpu()
        if data.dtype == torch.bfloat16:
            target = target or "bfloat16"
            data = data if target == "bfloat16" else data.float()
    if not (isinstance(data, torch.Tensor) and target == "bfloat16"):
        data = np.asarray(data.numpy() if isinstance(data, torch.Tensor) else data)
        if data.dtype.name == "bfloat16":  # from the ml_dtypes package
            data, target = data.astype("float32"), target or "bfloat16"
        if data.dtype.kind not in "fiub":
            Checks(op).fail("data", "hold real numbers or booleans", data.dtype, TypeError)
        target = target or _default_dtype(data.dtype)
        if target in ("int32", "uint8") and data.dtype.name != target and data.size:
            bounds = np.iinfo(target)
            if not bounds.min <= data.min().item() <= data.max().item() <= bounds.max or (data % 1).any():
                Checks(op).fail(
                    "data", f"be whole numbers that fit {target}", f"{data.min()} to {data.max()}"
                )
        if target != "bfloat16":
            return data.shape, target, np.ascontiguousarray(data, target).reshape(-1).view("uint8")
        data = torch.from_numpy(np.array(data, "float32"))
    bits = data.to(torch.bfloat16).contiguous().view(torch.int16).numpy()
    return tuple(data.shape), "bfloat16", bits.reshape(-1).view("uint8")


def _default_dtype(dtype: np.dtype) -> str:
    if dtype.name in ITEM_BYTES:
        return dtype.name
    return "float32" if dtype.kind == "f" else "int32"


def _pad_to_words(raw: np.ndarray) -> memoryview:
    return (np.pad(raw, (0, -raw.size % 4)) if raw.size % 4 else raw).data
