"""Timing the generator on quantised weights, beside llama.cpp. The GGUF files hold random blocks."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

import torch

from fusewright.bench import gguf_files, llama_cpp_baseline
from fusewright.bench.calls import NO_RIVAL, Case, Rival
from fusewright.bench.decode import BATCH, GREEDY, PROMPT, SHORT, throughput
from fusewright.bench.results import Job, Mismatch, Result
from fusewright.bench.shapes import SHAPES, random_model, shape
from fusewright.llm import LLM, load
from fusewright.runtime.backend import backend
from fusewright.runtime.checks import Checks
from fusewright.runtime.devices import WEBGPU, find_device

NAME, MODEL, TINY_MODEL = "quantized", "qwen2.5-1.5b", "a tiny model"
SMALL = shape("qwen2", 256, 512, 2, 4, 2, 1024)

UNQUANTIZED = "unquantised"
GGUF_FORMATS = ("Q8_0", "Q4_K_M")
FORMATS = (*GGUF_FORMATS, "int8", "int4", "fp8")

# For each model, its formats and its cases. Where it runs unquantised too, that is the others' baseline.
Plan = dict[str, tuple[Sequence[str], Sequence[Case]]]
CUDA_PLAN: Plan = {
    MODEL: (FORMATS, [GREEDY, SHORT, BATCH, PROMPT]),
    "llama-3.1-8b": (["Q4_K_M", "int4"], [GREEDY, BATCH]),
}
WEBGPU_PLAN: Plan = {MODEL: (GGUF_FORMATS, [SHORT]), "llama-3.1-8b": ([UNQUANTIZED, "Q4_K_M"], [GREEDY])}
CPU_PLAN: Plan = {"smollm2-135m": ([UNQUANTIZED, *FORMATS], [Case("16 + 16 tokens", 16, 16)])}
SOFTWARE_ADAPTER_PLAN: Plan = {TINY_MODEL: (GGUF_FORMATS, [replace(SHORT, prompt=8, new=8)])}
IN_LLAMA_CPP = (GREEDY, BATCH)


def jobs(dtype: torch.dtype, device: Any, baselines: bool) -> list[Job]:
    """`device` may be a WebGPU engine."""
    if isinstance(device, torch.device):
        bench, plan = (
            QuantizedBench(dtype, device, baselines),
            CUDA_PLAN if device.type == "cuda" else CPU_PLAN,
        )
    else:
        bench = QuantizedBench(dtype, find_device(Checks("bench")), baselines=False, on_webgpu=True)
        plan = SOFTWARE_ADAPTER_PLAN if device.adapter.is_software else WEBGPU_PLAN
    return [bench.job(model, format, cases) for model, (formats, cases) in plan.items() for format in formats]


@dataclass
class QuantizedBench:
    dtype: torch.dtype
    device: torch.device  # on WebGPU, where PyTorch makes the weights and the logits to check against
    baselines: bool
    on_webgpu: bool = False
    unquantized_rates: dict[tuple[str, str], float] = field(default_factory=dict)  # by model and case

    def job(self, model: str, format: str, cases: Sequence[Case]) -> Job:
        llama_cpp = None
        if self.baselines and format in GGUF_FORMATS and llama_cpp_baseline.is_installed(self.device):
            shared = [case for case in cases if case in IN_LLAMA_CPP]
            llama_cpp = partial(llama_cpp_baseline.time_cases, _writer(model, format), shared, self.device)
        return Job(f"{model} {format}", partial(self.run, model, format, cases), llama_cpp, model)

    def run(
        self, model: str, format: str, cases: Sequence[Case], rival: Rival = NO_RIVAL
    ) -> Iterator[Result]:
        label, is_gguf = f"{model}, {format}", format in GGUF_FORMATS
        with gguf_files.temporary(_writer(model, format)) if is_gguf else contextlib.nullcontext() as file:
            llm = self._load(model, format, file)
            for case in cases:
                rate, rivals = throughput(llm, case, self.device), {}
                if format == UNQUANTIZED:
                    self.unquantized_rates[model, case.label] = rate
                elif unquantized := self.unquantized_rates.get((model, case.label)):
                    rivals[UNQUANTIZED] = unquantized
                if case.label in rival.seconds:
                    rivals[rival.name] = case.rows * case.new / rival.seconds[case.label]
                yield Result(
                    NAME, f"{label}, {case.label}", "tokens/s", rate, rivals, versions=rival.versions
                )
            note = f"the file has {file.stat().st_size / 2**20:,.0f}" if file else ""
        yield Result(NAME, f"{label}, weights", "MiB", llm.weight_bytes / 2**20, note=note)

    def _load(self, model: str, format: str, file: Path | None) -> LLM:
        """On a CPU, float32 stands for the default: a 16-bit checkpoint, loaded with no `dtype`."""
        is_default = self.device.type == "cpu" and self.dtype == torch.float32
        stored, dtype = (torch.bfloat16, "auto") if is_default else (self.dtype, self.dtype)
        source = file or random_model(_settings(model), stored, self.device)
        load_source = partial(load, source, quantize=None if file or format == UNQUANTIZED else format)
        llm = load_source(device=WEBGPU if self.on_webgpu else self.device, dtype=dtype)
        wide = self.dtype if format == UNQUANTIZED else torch.float32  # which costs packed weights no memory
        verify(f"{model}, {format}", llm, load_source(device=self.device, dtype=wide))
        return llm


def _settings(model: str) -> dict[str, Any]:
    return SMALL if model == TINY_MODEL else SHAPES[model]


def _writer(model: str, format: str) -> Callable[[Path], None]:
    """It is seeded, so llama.cpp and we get the same file."""
    return partial(gguf_files.write_random, settings=_settings(model), mixture=format)


def verify(label: str, llm: LLM, reference: LLM) -> None:
    """Against plain PyTorch on the same weights. Rounding to 16 bits costs about 2%."""
    ids = torch.randint(llm.config.vocabulary, (24,), generator=torch.Generator().manual_seed(0)).tolist()
    with backend("reference"):
        exact = reference.logits(ids, prefill=len(ids))
    errors = (llm.logits(ids, prefill=20) - exact).norm(dim=1) / exact.norm(dim=1)
    if not errors.max() < 0.08:
        raise Mismatch(f"{label} is wrong: its logits are off by {errors.max():.1%}")
