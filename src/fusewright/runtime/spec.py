"""An op's spec: the one description that its tests, `fusewright check` and `fusewright bench` read."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

Shape = tuple[int, ...]


class Random:
    """Seeded random tensors of one dtype on one device."""

    def __init__(self, dtype: torch.dtype, device: torch.device | str, seed: int = 0) -> None:
        self.dtype, self.device = dtype, torch.device(device)
        self._generator = torch.Generator("cuda" if self.device.type == "cuda" else "cpu").manual_seed(seed)

    def __call__(self, *shape: int, scale: float = 1.0, mean: float = 0.0) -> Tensor:
        return torch.empty(shape, dtype=self.dtype, device=self.device).normal_(
            mean, scale, generator=self._generator
        )

    def weight(self, outputs: int, inputs: int) -> Tensor:
        """A matrix that keeps its input's scale."""
        return self(outputs, inputs, scale=max(inputs, 1) ** -0.5)


@dataclass(frozen=True)
class Spec:
    op: Callable[..., Any]
    dims: tuple[str, ...]  # what each number of a shape means
    inputs: Callable[..., tuple[Any, ...]]  # (random, *shape) to the op's arguments
    cases: tuple[Shape, ...]  # small and awkward, on both sides of every dispatch threshold
    workloads: tuple[Shape, ...]  # what the benchmark times
    cost: Callable[..., tuple[int, int]]  # (bytes per element, *shape) to the least bytes and FLOPs
    eager: Callable[..., Any]  # what a PyTorch user would write; also timed under torch.compile
    options: Mapping[str, Any] = field(default_factory=dict)  # keyword arguments for `op` and `eager`
    differentiable: bool = False

    @property
    def name(self) -> str:
        return self.op.__name__

    def label(self, shape: Shape) -> str:
        return f"{self.name} {'×'.join(map(str, shape))}"


def parse_sizes(name: str, text: str, dims: tuple[str, ...]) -> Shape:
    """A shape as people type it: `1,1536,8960` or `1x1536x8960`."""
    parts = re.split(r"\s*[,x×]\s*", text.strip().lower())
    if len(parts) != len(dims) or not all(part.isdecimal() and 0 < int(part) < 2**31 for part in parts):
        raise ValueError(
            f"{text!r} is no shape for {name}, which takes the positive integers {','.join(dims)}"
        )
    return tuple(map(int, parts))
