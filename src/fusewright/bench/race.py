"""One piece of work, done by us and by each rival in turn."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from fusewright.bench import timing
from fusewright.bench.results import Mismatch, Result
from fusewright.bench.timing import Call
from fusewright.testing import compare


@dataclass(frozen=True)
class Race:
    name: str
    case: str
    device: torch.device
    backward: bool = False
    least: float | None = None  # seconds at the hardware's ceiling
    targets: Mapping[str, float] = field(default_factory=dict)  # as in a `Workload`
    note: str = ""
    uncaptured: tuple[str, ...] = ()  # rivals that cannot run in a CUDA graph, and so have no device time

    def run(self, passes: Mapping[str, Sequence[Call]]) -> list[Result]:
        """`passes` has the calls that each contender makes in one timed pass. Ours come first."""
        meters = {"loop": timing.loop_timer}
        if self.device.type == "cuda":
            meters |= {"device": timing.device_timer} | (
                {"memory": timing.memory_meter} if self.backward else {}
            )
        with torch.set_grad_enabled(self.backward):
            passes = {name: timing.shortened(calls, self.device) for name, calls in passes.items()}
        results = []
        for kind, meter in meters.items():
            names = [name for name in passes if kind != "device" or name not in self.uncaptured]
            with torch.set_grad_enabled(self.backward):
                ours, *others = timing.medians(*[meter(passes[name], self.device) for name in names])
            rivals = dict(zip(names[1:], others, strict=True))
            unit, scale = ("MiB", 2**-20) if kind == "memory" else ("µs", 1e6)
            share = None if kind == "memory" or self.least is None else self.least / ours
            target = self._target(kind, rivals)
            shown = {name: figure * scale for name, figure in rivals.items()}
            case = f"{self.case}, {kind}"
            results.append(
                Result(
                    self.name, case, unit, ours * scale, shown, share, target and target * scale, self.note
                )
            )
        return results

    def _target(self, kind: str, rivals: dict[str, float]) -> float | None:
        """The strictest of those that can be judged by this run."""
        known = {f"{kind}, {name}": figure for name, figure in rivals.items()}
        known |= {kind: min(rivals.values())} if rivals else {}
        known |= {f"{kind}, ceiling": self.least} if self.least else {}
        return min((known[key] / times for key, times in self.targets.items() if key in known), default=None)


def verify(label: str, op: Callable[..., Any], *args: Any, **options: Any) -> None:
    if not (comparison := compare(op, *args, **options)):
        raise Mismatch(f"{label} is wrong: {comparison.worst}")


def compiler() -> Callable[..., Any]:
    """A fresh `torch.compile` of "call the first argument with the others"."""
    torch.compiler.reset()
    # The lambda, because a bare builtin such as torch.topk would not be compiled.
    return torch.compile(lambda function, *args, **kwargs: function(*args, **kwargs), dynamic=False)


def upstream_for(result: Tensor | Sequence[Tensor]) -> list[Tensor]:
    return [torch.randn_like(output) for output in ([result] if isinstance(result, Tensor) else result)]


def with_backward(forward: Call, leaves: Sequence[Tensor], upstream: Sequence[Tensor] | None) -> None:
    torch.autograd.grad(forward(), leaves, upstream)
