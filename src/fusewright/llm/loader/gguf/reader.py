"""Opening a file with the `gguf` package, without trusting the sizes in its header."""

import struct
from pathlib import Path
from typing import Any

import gguf
import numpy as np

from fusewright.llm.loader import mapped
from fusewright.llm.loader.gguf.locate import MAGIC

MAX_ENTRIES = 2**20  # tensors, or keys
MAX_ARRAY = 2**24


class _Truncated(Exception):
    pass


class _Reader(gguf.GGUFReader):
    """The base class reads past the end silently, and takes seconds over a vocabulary."""

    def _get(self, offset: int, dtype: Any, count: int = 1, override_order: Any = None) -> Any:
        if not 0 <= (end := int(offset) + np.dtype(dtype).itemsize * int(count)) <= len(self.data):
            raise _Truncated(end)
        return super()._get(offset, dtype, count, override_order)

    def _get_field_parts(self, orig_offs: int, raw_type: int) -> Any:
        if raw_type != gguf.GGUFValueType.ARRAY:
            return super()._get_field_parts(orig_offs, raw_type)
        kind, count = struct.unpack("<IQ", self._get(orig_offs, np.uint8, 12).tobytes())
        if count > MAX_ARRAY:
            raise ValueError(f"it claims an array of {count:,} entries")
        end, values = orig_offs + 12, []
        if kind == gguf.GGUFValueType.STRING:
            raw = memoryview(self.data)
            for _ in range(count):
                start, end = end + 8, end + 8 + int.from_bytes(raw[end : end + 8], "little")
                if end > len(raw):
                    raise _Truncated(end)
                values.append(str(raw[start:end], "utf-8", "replace"))
        else:
            numbers = self._get(end, self.gguf_scalar_to_np[gguf.GGUFValueType(kind)], count)
            end, values = end + numbers.nbytes, numbers.tolist()
        return end - orig_offs, [np.array(values, object)], [0], [gguf.GGUFValueType.ARRAY]


def read(path: Path) -> tuple[dict[str, Any], list[Any]]:
    """Its metadata, and its tensors, which are memory-mapped."""
    with path.open("rb") as file:
        header = file.read(24)
    if header.startswith(b"version https://git-lfs"):
        raise ValueError(f"{path} is a Git LFS pointer; run `git lfs pull`")
    if not header.startswith(MAGIC):
        raise ValueError(f"{path} is not a GGUF file: it begins with {header[:8]!r}")
    try:
        version, tensors, keys = struct.unpack("<IQQ", header[4:].ljust(20, b"\0"))
        if len(header) == 24 and version not in (2, 3):
            raise ValueError(f"its version is {version}, and only little-endian versions 2 and 3 are read")
        if max(tensors, keys) > MAX_ENTRIES:
            raise ValueError(f"it claims {tensors:,} tensors and {keys:,} keys")
        if len(header) < 24:
            raise _Truncated(24)
        reader = _Reader(path, "r")
        mapped.track(reader.data)
        return {name: _value(field) for name, field in reader.fields.items()}, reader.tensors
    except _Truncated as error:
        sizes = f"it has {path.stat().st_size:,} bytes, and its header calls for at least {error.args[0]:,}"
        raise ValueError(f"{path} is truncated, or its header is damaged: {sizes}") from None
    except (ValueError, KeyError, IndexError, OverflowError) as error:
        raise ValueError(f"{path} has a header that cannot be read: {error}") from error


def _value(field: Any) -> Any:
    return field.parts[-1].tolist() if field.parts[-1].dtype == object else field.contents()
