"""A compiled shader and one dispatch of it. Kept out of `device.py`, which imports wgpu."""

from dataclasses import dataclass
from typing import Any, NamedTuple


@dataclass(frozen=True, eq=False)
class Pipeline:
    name: str
    native: Any
    layout: Any


class Dispatch(NamedTuple):
    pipeline: Pipeline
    bind_group: Any
    grid: tuple[int, int]
    uniforms: bytes  # padded to one slot
    work: float  # estimated cost in FLOPs, memory traffic included
