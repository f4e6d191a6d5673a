"""The device limits that shaders depend on."""

from typing import NamedTuple

UNIFORM_SLOT_BYTES = 256  # per dispatch: the largest offset alignment that a device may require
MAX_GRID = 65_535  # workgroups in one dimension


class Limits(NamedTuple):
    binding_bytes: int
    buffer_bytes: int
    bindings: int  # storage buffers per shader
    workgroup_bytes: int
    subgroups: bool


DEFAULT_LIMITS = Limits(128 * 2**20, 256 * 2**20, 8, 16 * 1024, subgroups=False)
