"""Timing the generator on WebGPU."""

from dataclasses import dataclass, replace
from typing import Any

import torch

from fusewright.bench.decode import BATCH, GREEDY, LONG, PROMPT, SAMPLED, SHORT, Bench
from fusewright.bench.results import Job
from fusewright.bench.shapes import parse_shape
from fusewright.bench.timing import Roofline
from fusewright.bench.webgpu.speed import bandwidth
from fusewright.llm import LLM, load
from fusewright.runtime.checks import Checks
from fusewright.runtime.devices import WEBGPU, find_device
from fusewright.webgpu import ComputeEngine

LATER = replace(LONG, label="decode only after 2,048", prompt=2048)
CASES = (SHORT, GREEDY, SAMPLED, LATER, BATCH, PROMPT)
MODELS = ("qwen2.5-1.5b", "qwen3.5-0.8b")


@dataclass
class WebGPUBench(Bench):
    """`device` is where PyTorch makes the weights and the logits to check against."""

    engine: Any = None

    def load(self) -> LLM:
        return load(self.model, device=WEBGPU, dtype=self.dtype)

    @property
    def roofline(self) -> Roofline:
        return Roofline(bandwidth(self.engine), float("inf"))


def jobs(engine: ComputeEngine, shape: str | None, dtype: torch.dtype) -> list[Job]:
    names, cases = list(MODELS), list(CASES)
    if engine.adapter.is_software:
        names, cases = ["smollm2-135m"], [replace(GREEDY, label="greedy, 8 tokens", prompt=8, new=8)]
    shapes, device = map(parse_shape, [shape] if shape else names), find_device(Checks("bench"))
    benches = [WebGPUBench(name, settings, dtype, device, False, engine=engine) for name, settings in shapes]
    return [job for bench in benches for job in bench.jobs(cases)]
