"""Benchmarks an op against its baselines, from its spec."""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from fusewright.bench import liger, timing
from fusewright.bench.harness import Benchmark, fresh_compiler, random_grad_outputs, verify, with_backward
from fusewright.bench.results import Job, Result
from fusewright.bench.timing import Call
from fusewright.nn import FusedFFN
from fusewright.runtime.backend import backend, requested_backend, uses_kernels
from fusewright.runtime.layout import cdiv, clamp
from fusewright.runtime.spec import Random, Shape, Spec, Workload

# The ops are timed, and swept, in parts of a few minutes. An op that is not listed is in "other".
PARTS = {
    "norms": ("add_rms_norm", "dropout_add", "qk_norm_rope", "rms_norm", "rope", "swiglu"),
    "projections": ("gate_up_swiglu", "linear_gelu", "qkv_projection", "quantized_linear", "swiglu_mlp"),
    "logits": ("cross_entropy", "linear_cross_entropy", "sample", "top_k"),
    "ffn": ("ffn",),
    "streams": ("mhc_post", "mhc_pre", "sinkhorn", "stream_mix"),
    "fourier": ("fourier_derivatives", "fourier_features"),
}


def part_of(op: str) -> str:
    return next((part for part, names in PARTS.items() if op in names), "other")


def jobs(
    spec: Spec, shape: Shape | None, dtype: torch.dtype, device: torch.device, baselines: bool
) -> list[Job]:
    """The spec's own workloads, or else `shape`."""
    return [
        Job(
            spec.label(work.shape),
            partial(time_op, spec, work, dtype, device, baselines),
            part=part_of(spec.name),
        )
        for work in (spec.workloads if shape is None else [Workload(shape)])
    ]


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


# Builds our module and PyTorch's from an op's arguments. Both are called with the first argument.
MODULES = {"ffn": _ffn_modules}


def time_op(
    spec: Spec,
    workload: Workload,
    dtype: torch.dtype,
    device: torch.device,
    baselines: bool,
    eager_only: bool = False,
) -> list[Result]:
    on_gpu = device.type == "cuda"
    case = _describe(workload)
    dtype, options = workload.dtype or dtype, {**spec.options, **workload.options}
    fused = uses_kernels(spec.name, device, dtype)
    # Force our kernel unless the workload asks for `auto`; the note says when PyTorch may have run instead.
    path = "triton" if fused and workload.forced else requested_backend()
    note = "reference path" if not fused else "" if path == "triton" else "auto"
    nbytes, flops = (
        amount * (spec.with_backward if workload.backward else 1)
        for amount in spec.cost(dtype.itemsize, *workload.shape)
    )
    if not on_gpu and flops > 2e10:
        return []  # minutes of work for a CPU
    roofline_time = timing.roofline(device, dtype).min_time(nbytes, flops)
    num_calls = clamp(int(0.005 / roofline_time), 2, 64 if on_gpu else 4)

    # Rotate through inputs that total three times the L2 size, so that none is still cached.
    num_inputs = min(cdiv(3 * timing.cache_bytes(device), int(nbytes)) + 1, num_calls)
    inputs = [spec.inputs(Random(dtype, device, seed), *workload.shape) for seed in range(num_inputs)]
    if workload.backward:
        for args in inputs:
            spec.leaves(args)
    with backend(path):
        verify(f"{spec.name} {case}", spec.op, *inputs[0], **options)
        implementations = _implementations(
            spec, workload, inputs, options, baselines, baselines and not eager_only
        )
        passes = {
            name: [calls[i % num_inputs] for i in range(num_calls)] for name, calls in implementations.items()
        }
        not_capturable = ("liger", "liger tuned") if spec.name in liger.NOT_CAPTURABLE else ()
        benchmark = Benchmark(spec.name, case, device, workload.backward, roofline_time, note, not_capturable)
        return benchmark.run(passes)


def _implementations(
    spec: Spec,
    workload: Workload,
    inputs: list[tuple[Any, ...]],
    options: dict[str, Any],
    eager: bool,
    all_baselines: bool,
) -> dict[str, list[Call]]:
    """For ours and each baseline, one call per set of inputs."""
    compiled, liger_ops = (
        (fresh_compiler(), liger.op_baselines(spec.name, inputs[0])) if all_baselines else (None, {})
    )
    implementations: dict[str, list[Call]] = {}
    for args in inputs:
        ours, baseline = MODULES[spec.name](*args) if workload.module else (spec.op, spec.eager)
        functions: dict[str, Any] = {"ours": ours, "eager": baseline} if eager else {"ours": ours}
        if compiled:
            functions |= {"compiled": partial(compiled, baseline), **liger_ops}
        for name, function in functions.items():
            call_args = [_copy(arg) for arg in args] if name in liger_ops else args
            call: Call = partial(function, *(call_args[:1] if workload.module else call_args), **options)
            if workload.backward:
                leaves = spec.leaves(call_args)
                call = partial(with_backward, call, leaves, random_grad_outputs(spec.op(*args, **options)))
            implementations.setdefault(name, []).append(call)
    return implementations


def _copy(arg: Any) -> Any:
    return arg.detach().clone() if isinstance(arg, Tensor) else arg


def _describe(workload: Workload) -> str:
    words = ["×".join(map(str, workload.shape)), *map(str, workload.options.values())]
    words += [str(workload.dtype).removeprefix("torch.")] * (workload.dtype is not None)
    return ", ".join(words + ["module"] * workload.module + ["with backward"] * workload.backward)
