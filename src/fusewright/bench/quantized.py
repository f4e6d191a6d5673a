"""Timing the generator on quantised weights. Its GGUF files hold random blocks."""

import tempfile
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch

from fusewright.bench import gguf_files
from fusewright.bench.decode import BATCH, PROMPT, SHORT, Case, throughput
from fusewright.bench.results import Job, Mismatch, Result
from fusewright.bench.shapes import SHAPES, random_model, shape
from fusewright.llm import LLM, load
from fusewright.runtime.backend import backend
from fusewright.runtime.checks import Checks
from fusewright.runtime.devices import WEBGPU, find_device

NAME, MODEL = "quantized", "qwen2.5-1.5b"
SMALL = shape("qwen2", 256, 512, 2, 4, 2, 1024)  # for a CPU, or a software adapter
TARGETS = {"Q8_0": 950, "int8": 950, "Q4_K_M": 1120, "int4": 1120}
WEBGPU_TARGETS = {"Q4_K_M": 500}
MEMORY_OVER_FILE = 1.15


def jobs(dtype: torch.dtype, device: Any, baselines: bool) -> list[Job]:
    """`device` may be a WebGPU engine."""
    formats = TARGETS if isinstance(device, torch.device) else ("Q8_0", "Q4_K_M")
    return [Job(f"decode {format}", partial(_time, format, dtype, device)) for format in formats]


def _time(format: str, dtype: torch.dtype, device: Any) -> Iterator[Result]:
    on_webgpu = not isinstance(device, torch.device)
    full = not device.adapter.is_software if on_webgpu else device.type == "cuda"
    torch_device = find_device(Checks("bench")) if on_webgpu else device
    settings, label = (SHAPES[MODEL], f"{MODEL}, {format}") if full else (SMALL, f"a tiny model, {format}")
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        source, quantize = random_model(settings, dtype, torch_device), format if "int" in format else None
        if quantize is None:
            type_of = partial(gguf_files.q4_k_m, layers=settings["num_hidden_layers"])
            model, source = source, Path(folder) / "model.gguf"
            gguf_files.write(source, model, type_of if "K" in format else lambda _: format)
            del model
        llm = load(source, device=WEBGPU if on_webgpu else device, dtype=dtype, quantize=quantize)
        _verify(label, llm, load(source, device=torch_device, dtype="float32", quantize=quantize))
        file_size = source.stat().st_size if isinstance(source, Path) else None
        del source

    targets = (WEBGPU_TARGETS if on_webgpu else TARGETS) if full else {}
    cases: list[Case] = (
        [SHORT, *[BATCH, PROMPT] * (not on_webgpu)] if full else [replace(SHORT, prompt=8, new=8)]
    )
    for case in cases:
        target = targets.get(format) if case == SHORT else None
        yield Result(
            NAME, f"{label}, {case.label}", "tokens/s", throughput(llm, case, torch_device), target=target
        )
    limit = None if file_size is None else MEMORY_OVER_FILE * file_size / 2**20
    note = "" if file_size is None else f"the file has {file_size / 2**20:,.0f}"
    yield Result(NAME, f"{label}, weights", "MiB", llm.weight_bytes / 2**20, target=limit, note=note)


def _verify(label: str, llm: LLM, float32_llm: LLM) -> None:
    """Against plain PyTorch in float32 on the same weights. Rounding to 16 bits costs about 2%."""
    ids = torch.randint(llm.config.vocabulary, (24,), generator=torch.Generator().manual_seed(0)).tolist()
    with backend("reference"):
        exact = float32_llm.logits(ids, prefill=len(ids))
    errors = (llm.logits(ids, prefill=20) - exact).norm(dim=1) / exact.norm(dim=1)
    if not errors.max() < 0.08:
        raise Mismatch(f"{label} is wrong: its logits are off by {errors.max():.1%}")
