"""An op's spec: the one description that its tests, `fusewright check` and `fusewright bench` read."""

import re
from collections.abc import Callable, Mapping, Sequence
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

    def weight(self, out_features: int, in_features: int) -> Tensor:
        """A matrix that preserves its input's variance."""
        return self(out_features, in_features, scale=max(in_features, 1) ** -0.5)

    def labels(self, count: int, classes: int) -> Tensor:
        return torch.empty(count, dtype=torch.int64, device=self.device).random_(
            classes, generator=self._generator
        )


@dataclass(frozen=True)
class Workload:
    """One thing for the benchmark to time."""

    shape: Shape
    options: Mapping[str, Any] = field(default_factory=dict)  # on top of the spec's
    dtype: torch.dtype | None = None  # if not the benchmark's own
    backward: bool = False
    module: bool = False  # through the op's module, and beside PyTorch's
    forced: bool = True  # whether the kernel is forced, or `auto` may mix in PyTorch's


def forward_and_backward(*shapes: Shape) -> tuple[Workload, ...]:
    return tuple(Workload(shape, backward=backward) for shape in shapes for backward in (False, True))


@dataclass(frozen=True)
class Spec:
    op: Callable[..., Any]
    dims: tuple[str, ...]  # what each number of a shape means
    inputs: Callable[..., tuple[Any, ...]]  # (random, *shape) to the op's arguments
    cases: tuple[Shape, ...]  # small and awkward, on both sides of every dispatch threshold
    workloads: tuple[Workload, ...]
    cost: Callable[..., tuple[int, int]]  # (bytes per element, *shape) to the least bytes and FLOPs
    eager: Callable[..., Any]  # what a PyTorch user would write; also timed under torch.compile
    options: Mapping[str, Any] = field(default_factory=dict)  # keyword arguments for `op` and `eager`
    differentiable: bool = False
    constants: tuple[int, ...] = ()  # float arguments that get no gradient even so
    with_backward: float = 3  # how many times the cost is then

    @property
    def name(self) -> str:
        return self.op.__name__

    def leaves(self, args: Sequence[Any]) -> list[Tensor]:
        """Make every argument that can have a gradient require one, and return those."""
        candidates = [arg for i, arg in enumerate(args) if i not in self.constants]
        floats = [arg for arg in candidates if isinstance(arg, Tensor) and arg.is_floating_point()]
        return [arg.requires_grad_() for arg in floats if self.differentiable]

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
