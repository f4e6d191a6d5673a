"""Measures one benchmark case for our implementation and for each baseline."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from fusewright.bench import timing
from fusewright.bench.results import Mismatch, Result
from fusewright.bench.timing import Call
from fusewright.testing import compare


@dataclass(frozen=True)
class Benchmark:
    name: str
    case: str
    device: torch.device
    backward: bool = False
    roofline_time: float | None = None  # seconds
    note: str = ""
    not_capturable: tuple[str, ...] = ()  # baselines that cannot run in a CUDA graph, so have no device time

    def run(self, passes: Mapping[str, Sequence[Call]]) -> list[Result]:
        """`passes` has the calls of one timed pass for each implementation, with ours first."""
        meters = {"loop": timing.loop_timer}
        if self.device.type == "cuda":
            meters |= {"device": timing.device_timer} | (
                {"memory": timing.memory_meter} if self.backward else {}
            )
        with torch.set_grad_enabled(self.backward):
            passes = {name: timing.truncate_calls(calls, self.device) for name, calls in passes.items()}
        results = []
        for kind, meter in meters.items():
            names = [name for name in passes if kind != "device" or name not in self.not_capturable]
            with torch.set_grad_enabled(self.backward):
                ours, *others = timing.medians(*[meter(passes[name], self.device) for name in names])
            baselines = dict(zip(names[1:], others, strict=True))
            unit, scale = ("MiB", 2**-20) if kind == "memory" else ("µs", 1e6)
            share = None if kind == "memory" or self.roofline_time is None else self.roofline_time / ours
            scaled = {name: value * scale for name, value in baselines.items()}
            results.append(
                Result(self.name, f"{self.case}, {kind}", unit, ours * scale, scaled, share, self.note)
            )
        return results


def verify(label: str, op: Callable[..., Any], *args: Any, **options: Any) -> None:
    if not (comparison := compare(op, *args, **options)):
        raise Mismatch(f"{label} is wrong: {comparison.worst}")


def fresh_compiler() -> Callable[..., Any]:
    """A fresh `torch.compile` of `lambda function, *args: function(*args)`."""
    torch.compiler.reset()
    # Wrapped in a lambda, because a bare builtin such as torch.topk would not be compiled.
    return torch.compile(lambda function, *args, **kwargs: function(*args, **kwargs), dynamic=False)


def random_grad_outputs(result: Tensor | Sequence[Tensor]) -> list[Tensor]:
    return [torch.randn_like(output) for output in ([result] if isinstance(result, Tensor) else result)]


def with_backward(forward: Call, leaves: Sequence[Tensor], grad_outputs: Sequence[Tensor] | None) -> None:
    torch.autograd.grad(forward(), leaves, grad_outputs)
