"""Timing an op beside its rivals, from its spec."""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from fusewright.bench import liger, timing
from fusewright.bench.race import Race, compiler, upstream_for, verify, with_backward
from fusewright.bench.results import Result
from fusewright.bench.timing import Call
from fusewright.nn import FusedFFN
from fusewright.runtime.backend import backend, requested_backend, uses_kernels
from fusewright.runtime.layout import cdiv, clamp
from fusewright.runtime.spec import Random, Spec, Workload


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
    spec: Spec,
    work: Workload,
    dtype: torch.dtype,
    device: torch.device,
    rivals: bool,
    eager_only: bool = False,
) -> list[Result]:
    on_gpu = device.type == "cuda"
    aimed = on_gpu and rivals and dtype == torch.bfloat16
    case = _describe(work)
    dtype, options = work.dtype or dtype, {**spec.options, **work.options}
    fused = uses_kernels(spec.name, device, dtype)
    # Unless the workload says otherwise, PyTorch is never timed under our name without a word.
    path = "triton" if fused and work.forced else requested_backend()
    note = "reference path" if not fused else "" if path == "triton" else "auto"
    size, flops = (
        amount * (spec.with_backward if work.backward else 1)
        for amount in spec.cost(dtype.itemsize, *work.shape)
    )
    if not on_gpu and flops > 2e10:
        return []  # minutes of work for a CPU
    least = timing.ceiling(device, dtype).least_time(size, flops)
    count = clamp(int(0.005 / least), 2, 64 if on_gpu else 4)

    # An input comes round again only after three cachefuls of others.
    distinct = min(cdiv(3 * timing.cache_bytes(device), int(size)) + 1, count)
    inputs = [spec.inputs(Random(dtype, device, seed), *work.shape) for seed in range(distinct)]
    if work.backward:
        for args in inputs:
            spec.leaves(args)
    with backend(path):
        verify(f"{spec.name} {case}", spec.op, *inputs[0], **options)
        contenders = _contenders(spec, work, inputs, options, rivals, rivals and not eager_only)
        passes = {name: [calls[i % distinct] for i in range(count)] for name, calls in contenders.items()}
        targets = work.targets if aimed and fused else {}
        uncaptured = ("liger", "liger tuned") if spec.name in liger.UNCAPTURED else ()
        return Race(spec.name, case, device, work.backward, least, targets, note, uncaptured).run(passes)


def _contenders(
    spec: Spec,
    work: Workload,
    inputs: list[tuple[Any, ...]],
    options: dict[str, Any],
    eager: bool,
    all_rivals: bool,
) -> dict[str, list[Call]]:
    """For us and each rival, one call per set of inputs."""
    compiled, others = (compiler(), liger.op_rivals(spec.name, inputs[0])) if all_rivals else (None, {})
    contenders: dict[str, list[Call]] = {}
    for args in inputs:
        ours, theirs = MODULES[spec.name](*args) if work.module else (spec.op, spec.eager)
        functions: dict[str, Any] = {"ours": ours, "eager": theirs} if eager else {"ours": ours}
        if compiled:
            functions |= {"compiled": partial(compiled, theirs), **others}
        for name, function in functions.items():
            own = [_copy(arg) for arg in args] if name in others else args
            call: Call = partial(function, *(own[:1] if work.module else own), **options)
            if work.backward:
                call = partial(with_backward, call, spec.leaves(own), upstream_for(spec.op(*args, **options)))
            contenders.setdefault(name, []).append(call)
    return contenders


def _copy(arg: Any) -> Any:
    return arg.detach().clone() if isinstance(arg, Tensor) else arg


def _describe(work: Workload) -> str:
    words = ["×".join(map(str, work.shape)), *map(str, work.options.values())]
    words += [str(work.dtype).removeprefix("torch.")] * (work.dtype is not None)
    return ", ".join(words + ["module"] * work.module + ["with backward"] * work.backward)
