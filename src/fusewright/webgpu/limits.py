"""What a device allows, as far as the shaders care."""

from typing import NamedTuple

SLOT = 256  # bytes for the numbers of one dispatch: the coarsest alignment that a device may ask for
MAX_GRID = 65_535  # workgroups in one dimension


class Limits(NamedTuple):
    binding_bytes: int
    buffer_bytes: int
    bindings: int  # tensors in one shader
    workgroup_bytes: int
    subgroups: bool


DEFAULT_LIMITS = Limits(128 * 2**20, 256 * 2**20, 8, 16 * 1024, subgroups=False)
