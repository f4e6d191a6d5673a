"""Everything that the benchmark can time, by name, and the parts that a whole run is cut into.

Listing jobs never uses the GPU.
"""

import importlib
import importlib.util
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch

from fusewright.bench import ops
from fusewright.bench.results import Job
from fusewright.bench.webgpu import speed
from fusewright.bench.webgpu.cases import methods
from fusewright.ops import specs
from fusewright.runtime.devices import WEBGPU
from fusewright.runtime.spec import parse_sizes
from fusewright.webgpu import ComputeEngine

# What is timed beyond single ops and `decode`. Each is a module with a function `jobs`.
SCENARIOS = (
    "attention",
    "batching",
    "capture",
    "hyper_connections",
    "models",
    "pinn",
    "quantized",
    "sweep",
    "training",
    "verification",
)
NAMED_ONLY = ("lora", "experts", "serve", "speculation")  # they need PEFT, a whole 80 GB GPU, or a download

# The order of a whole run: first what the page's summary needs.
_WHOLE_RUN = "batching serve models experts quantized speculation verification lora training capture"
_WHOLE_RUN += " hyper_connections pinn attention ops decode sweep"
WEBGPU_PARTS = tuple(f"{WEBGPU}:{name}" for name in ("decode", "quantized", "ops"))


@dataclass(frozen=True)
class Options:
    """The command's flags."""

    dtype: str | None = None
    baselines: bool = True
    shape: str | None = None
    tokenizer: str | None = None
    model: str | None = None
    draft: str | None = None

    def dtype_name(self, device: Any) -> str:
        if isinstance(device, ComputeEngine):
            return self.dtype or "float32, models in bfloat16"
        return self.dtype or ("bfloat16" if device.type == "cuda" else "float32")


def names() -> list[str]:
    return list(dict.fromkeys(["decode", *specs(), *SCENARIOS, *NAMED_ONLY]))


def webgpu_names() -> list[str]:
    return ["decode", "dispatch", "quantized", *methods()]


def jobs(chosen: Sequence[str], device: Any, options: Options) -> list[Job]:
    """With nothing chosen, those of every name but `NAMED_ONLY`. `device` may be a WebGPU engine."""
    if isinstance(device, ComputeEngine):
        return _webgpu_jobs(chosen, device, options)
    chosen = chosen or [name for name in names() if name not in NAMED_ONLY]
    if options.shape is not None and chosen[0] not in ("decode", *specs()):
        hint = "" if chosen[0] in NAMED_ONLY else "; the ops that it is made of do"
        raise ValueError(f"{chosen[0]} has no --shape{hint}")
    _require_peft(chosen)
    scenarios = [name for name in (*NAMED_ONLY, *SCENARIOS) if name in chosen and options.shape is None]
    planned = _scenario_jobs("decode", device, options) if "decode" in chosen else []
    planned += _op_jobs(chosen, device, options)
    return planned + [job for name in scenarios for job in _scenario_jobs(name, device, options)]


def parts(device: torch.device, options: Options) -> list[str]:
    """Those of a whole run, but for `WEBGPU_PARTS`. Each takes an H100 a few minutes."""
    return list(
        dict.fromkeys(j.part for name in _WHOLE_RUN.split() for j in _in_parts(name, device, options))
    )


def part_jobs(part: str, device: Any, options: Options) -> list[Job]:
    name, _, rest = part.partition(":")
    if name == WEBGPU:
        return _webgpu_jobs([*speed.WORKLOADS, "dispatch"] if rest == "ops" else [rest], device, options)
    _require_peft([name])
    return [job for job in _in_parts(name, device, options) if job.part == part]


def _in_parts(name: str, device: torch.device, options: Options) -> list[Job]:
    planned = (
        _op_jobs(list(specs()), device, options) if name == "ops" else _scenario_jobs(name, device, options)
    )
    return [replace(job, part=f"{name}:{job.part}" if job.part else name) for job in planned]


def _require_peft(chosen: Sequence[str]) -> None:
    if "lora" in chosen and importlib.util.find_spec("peft") is None:
        raise ValueError("`bench lora` needs PEFT: pip install peft")


def _scenario_jobs(name: str, device: torch.device, options: Options) -> list[Job]:
    """Imports lazily, because some scenarios import transformers or the compiler."""
    more: dict[str, tuple[Any, ...]] = {
        "decode": (options.shape,),
        "serve": (options.tokenizer,),
        "speculation": (options.model, options.draft),
    }
    module, dtype = (
        importlib.import_module(f"fusewright.bench.{name}"),
        getattr(torch, options.dtype_name(device)),
    )
    return module.jobs(dtype, device, options.baselines, *more.get(name, ()))


def _op_jobs(chosen: Sequence[str], device: torch.device, options: Options) -> list[Job]:
    planned, dtype = [], getattr(torch, options.dtype_name(device))
    for name, spec in specs().items():
        if name in chosen:
            shape = None if options.shape is None else parse_sizes(name, options.shape, spec.dims)
            planned += ops.jobs(spec, shape, dtype, device, options.baselines)
    return planned


def _webgpu_jobs(chosen: Sequence[str], engine: ComputeEngine, options: Options) -> list[Job]:
    shape = None
    for name in (name for name in chosen if name in methods()):
        dims = methods()[name].dims
        if options.shape is not None:
            shape = parse_sizes(name, options.shape, dims)
        elif name not in speed.WORKLOADS:
            raise ValueError(f"{name} has no size of its own on webgpu; give --shape {','.join(dims)}")
    chosen, model_dtype = chosen or webgpu_names(), getattr(torch, options.dtype or "bfloat16")
    planned = speed.jobs(engine, list(chosen), shape, getattr(torch, options.dtype or "float32"))
    if "decode" in chosen:
        from fusewright.bench.webgpu import decode

        planned += decode.jobs(engine, options.shape, model_dtype)
    if "quantized" in chosen:
        from fusewright.bench import quantized

        planned += quantized.jobs(model_dtype, engine, False)
    return planned
