"""Timing an op beside its rivals, from its spec."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from fusewright.bench import timing
from fusewright.bench.results import Mismatch, Result
from fusewright.bench.timing import Call
from fusewright.nn import FusedFFN
from fusewright.runtime.backend import backend, requested_backend, uses_kernels
from fusewright.runtime.layout import cdiv, clamp
from fusewright.runtime.spec import Random, Spec, Workload
from fusewright.testing import compare


class PlainFFN(nn.Module):
    def __init__(self, fc1: nn.Linear, fc2: nn.Linear) -> None:
        super().__init__()
        self.fc1, self.fc2 = fc1, fc2

    def forward(self, x: Tensor) -> Tensor:
        return x + self.fc2(nn.functional.gelu(self.fc1(x)))


def _ffn_modules(x: Tensor, *parameters: Tensor) -> tuple[nn.Module, nn.Module]:
    ours = FusedFFN(x.shape[-1], len(parameters[0]), device="meta").eval()
    ours.load_state_dict(dict(zip(ours.state_dict(), parameters, strict=True)), assign=True)
    return ours, PlainFFN(ours.fc1, ours.fc2)


# From an op's arguments to our module and PyTorch's, both of which take the first argument.
MODULES = {"ffn": _ffn_modules}


def time_op(
    spec: Spec, work: Workload, dtype: torch.dtype, device: torch.device, rivals: bool
) -> Iterator[Result]:
    on_gpu = device.type == "cuda"
    aimed = on_gpu and rivals and dtype == torch.bfloat16
    case = _describe(work)
    dtype, options = work.dtype or dtype, {**spec.options, **work.options}
    fused = uses_kernels(spec.name, device, dtype)
    # Unless the workload says otherwise, PyTorch is never timed under our name without a word.
    path = "triton" if fused and work.forced else requested_backend()
    note = "reference path" if not fused else "" if path == "triton" else "auto"
    size, flops = (amount * (3 if work.backward else 1) for amount in spec.cost(dtype.itemsize, *work.shape))
    if not on_gpu and flops > 2e10:
        return  # minutes of work for a CPU
    least = timing.ceiling(device, dtype).least_time(size, flops)
    count = clamp(int(0.005 / least), 2, 64 if on_gpu else 4)

    # An input comes round again only after three cachefuls of others.
    distinct = min(cdiv(3 * timing.cache_bytes(device), size) + 1, count)
    inputs = [spec.inputs(Random(dtype, device, seed), *work.shape) for seed in range(distinct)]
    if work.backward:
        for args in inputs:
            spec.leaves(args)
    with backend(path):
        if not (comparison := compare(spec.op, *inputs[0], **options)):
            raise Mismatch(f"{spec.name} {case} is wrong: {comparison.worst}")

    contenders = _contenders(spec, work, inputs, options, rivals)
    passes = [[calls[i % distinct] for i in range(count)] for calls in contenders.values()]
    meters = {"loop": timing.loop_timer}
    if on_gpu:
        meters |= {
            "device": timing.device_timer,
            **({"memory": timing.memory_meter} if work.backward else {}),
        }
    with backend(path), torch.set_grad_enabled(work.backward):
        figures = {
            kind: timing.medians(*[meter(calls, device) for calls in passes])
            for kind, meter in meters.items()
        }

    for kind, (ours, *others) in figures.items():
        unit, scale = ("MiB", 2**-20) if kind == "memory" else ("µs", 1e6)
        theirs = {name: figure * scale for name, figure in zip(list(contenders)[1:], others, strict=True)}
        target = (
            min(theirs.values()) / work.targets[kind] if aimed and fused and kind in work.targets else None
        )
        share = None if kind == "memory" else least / ours
        yield Result(spec.name, f"{case}, {kind}", unit, ours * scale, theirs, share, target, note)


def _contenders(
    spec: Spec, work: Workload, inputs: list[tuple[Any, ...]], options: dict[str, Any], rivals: bool
) -> dict[str, list[Call]]:
    """For us and each rival, one call per set of inputs."""
    if rivals:
        torch.compiler.reset()
        # The lambda, because a bare builtin such as torch.topk would not be compiled.
        compiled = torch.compile(lambda function, *args, **kwargs: function(*args, **kwargs), dynamic=False)
    contenders: dict[str, list[Call]] = {}
    for args in inputs:
        ours, theirs, given = (
            (*MODULES[spec.name](*args), args[:1]) if work.module else (spec.op, spec.eager, args)
        )
        functions: dict[str, Any] = {
            "ours": ours,
            **({"eager": theirs, "compiled": partial(compiled, theirs)} if rivals else {}),
        }
        upstream = torch.randn_like(spec.eager(*args, **options)) if work.backward else None
        for name, function in functions.items():
            call: Call = partial(function, *given, **options)
            if upstream is not None:
                call = partial(_with_backward, call, spec.leaves(args), upstream)
            contenders.setdefault(name, []).append(call)
    return contenders


def _with_backward(forward: Call, leaves: list[Tensor], upstream: Tensor) -> None:
    torch.autograd.grad(forward(), leaves, upstream)


def _describe(work: Workload) -> str:
    words = ["×".join(map(str, work.shape)), *map(str, work.options.values())]
    words += [str(work.dtype).removeprefix("torch.")] * (work.dtype is not None)
    return ", ".join(words + ["module"] * work.module + ["with backward"] * work.backward)
