"""A LoRA step as PEFT sets it up: rank 16 on every projection, float32 adapters, autocast and fused AdamW."""

import importlib
import math
import tempfile
import warnings
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fusewright.bench import liger, processes, timing, unsloth_baseline
from fusewright.bench.lora_step import ALPHA, RANK, LoraStep, Measurement, adapters
from fusewright.bench.results import Job, Mismatch, Result
from fusewright.bench.shapes import SHAPES, TINY, random_model
from fusewright.bench.training import compile_layers, free_memory, measure_step, step_results
from fusewright.hf import patch
from fusewright.ops import linear_cross_entropy
from fusewright.runtime.backend import uses_kernels
from fusewright.runtime.spec import Random

NAME = "lora"


class Case(NamedTuple):
    model: str
    batch: tuple[int, int]
    checkpointing: bool

    @property
    def label(self) -> str:
        suffix = ", checkpointing" * self.checkpointing
        return f"step, {self.model}, {'×'.join(map(str, self.batch))} tokens{suffix}"

    @property
    def part(self) -> str:
        return f"{self.model}-{'x'.join(map(str, self.batch))}{'-checkpointing' * self.checkpointing}"

    @property
    def settings(self) -> dict[str, Any]:
        return (SHAPES | TINY)[self.model]


CASES = (
    Case("qwen2.5-1.5b", (4, 2048), False),
    Case("qwen2.5-1.5b", (4, 2048), True),
    Case("qwen2.5-1.5b", (2, 512), False),
    Case("gemma-4-e2b", (4, 2048), False),
)
_STAND_INS = {"qwen2.5-1.5b": "tiny-llama", "gemma-4-e2b": "tiny-gemma4"}  # without a GPU


def jobs(dtype: torch.dtype, device: torch.device, baselines: bool) -> list[Job]:
    cases = list(CASES)
    if device.type != "cuda":
        cases = [Case(_STAND_INS[c.model], (c.batch[0], 16), c.checkpointing) for c in cases]
    planned, with_unsloth = [], baselines and unsloth_baseline.is_installed(device)
    for case in cases:
        unsloth = partial(_measure_unsloth, case, dtype, device) if with_unsloth else None
        planned.append(
            Job(f"LoRA {case.label}", partial(_time, case, dtype, device, baselines), unsloth, case.part)
        )
    head = Job("skip_ignored", partial(_time_skip_ignored, cases[0], dtype, device), part=cases[0].part)
    return [*planned, head]


def model_and_batch(case: Case, dtype: torch.dtype, device: torch.device) -> tuple[Any, Tensor]:
    """The adapters are seeded and not zero, so that they matter to the first step."""
    peft = importlib.import_module("peft")  # like Liger, it is no dependency of ours
    config = peft.LoraConfig(r=RANK, lora_alpha=ALPHA, target_modules="all-linear")
    model = peft.get_peft_model(random_model(case.settings, dtype, device), config).train()
    generator = torch.Generator(device).manual_seed(0)
    for adapter in adapters(model).values():
        adapter.data.normal_(0.0, 0.3 * adapter.shape[1] ** -0.5, generator=generator)
    ids = Random(dtype, device).labels(math.prod(case.batch), case.settings["vocab_size"])
    return model, ids.view(case.batch)


def _measure(name: str, case: Case, dtype: torch.dtype, device: torch.device) -> dict[str, Measurement]:
    """A rival's defaults go by its name, and its best other setting by "NAME tuned"."""
    model, ids = model_and_batch(case, dtype, device)
    if case.checkpointing:
        model.gradient_checkpointing_enable({"use_reentrant": False})
    step = LoraStep(model, ids, dtype)
    if name == "liger":
        with liger.patched(model.get_base_model()):
            default = step.measure()
            best = liger.fastest_chunking(lambda size: step(chunk_mem_const=size), device)
            values = measure_step(partial(step, chunk_mem_const=best), device)
        tuned = default._replace(values=values, setting=f"chunk_mem_const={best}")
        return {"liger": default, "liger tuned": tuned}
    if name == "ours":
        patch(model)
    elif name == "compiled":
        compile_layers(model.get_base_model())
    return {name: step.measure()}


def _measure_unsloth(case: Case, dtype: torch.dtype, device: torch.device) -> dict[str, Measurement]:
    """The weights are drawn on the GPU, so that too takes a process. It stops at the first that fails."""
    measurements = {}
    with tempfile.TemporaryDirectory() as folder:
        try:
            processes.call(_save_for_unsloth, Path(folder), case, dtype, device)
            for name, setting in unsloth_baseline.settings(case.checkpointing).items():
                measurements[name] = unsloth_baseline.measure(Path(folder), setting)
        except ChildProcessError as error:
            warnings.warn(str(error), stacklevel=1)
    return measurements


def _save_for_unsloth(folder: Path, case: Case, dtype: torch.dtype, device: torch.device) -> None:
    unsloth_baseline.save(folder, *model_and_batch(case, dtype, device))


def _time(
    case: Case,
    dtype: torch.dtype,
    device: torch.device,
    baselines: bool,
    unsloth: dict[str, Measurement] | None = None,
) -> list[Result]:
    names = ["ours", *["eager", "compiled"] * baselines]
    names += ["liger"] * (baselines and liger.can_patch(case.settings["model_type"], device))
    measurements: dict[str, Measurement] = {}
    notes = ["reference path"] * (not uses_kernels(NAME, device, dtype))
    for name in names:
        free_memory()
        try:
            measurements |= _measure(name, case, dtype, device)
        except torch.OutOfMemoryError:
            if name == "ours":
                raise
            notes.append(f"{name} ran out of memory")
    if unsloth is not None:
        measurements |= unsloth
        notes += [
            f"{name} failed" for name in unsloth_baseline.settings(case.checkpointing) if name not in unsloth
        ]
    ours = measurements.pop("ours")
    for name, rival in measurements.items():
        ours.check(name, rival)
    notes += [f"{name}: {rival.setting}" for name, rival in measurements.items() if rival.setting]
    rivals = {name: rival.values for name, rival in measurements.items()}
    return step_results(NAME, case.label, ours.values, rivals, "; ".join(notes))


def _time_skip_ignored(case: Case, dtype: torch.dtype, device: torch.device) -> list[Result]:
    """The frozen head and its loss, forward and backward, where prompts are three quarters of the tokens."""
    random, (rows, length) = Random(dtype, device), case.batch
    width, vocab_size = case.settings["hidden_size"], case.settings["vocab_size"]
    x, weight = random(rows, length, width).requires_grad_(), random(vocab_size, width) * width**-0.5
    labels = random.labels(rows * length, vocab_size).view(rows, length)
    labels[:, : length * 3 // 4] = -100

    def gradient(skip: bool) -> Tensor:
        return torch.autograd.grad(linear_cross_entropy(x, weight, labels, skip_ignored=skip), x)[0]

    if not (gradient(True) - gradient(False)).norm() < 0.01 * gradient(False).norm():
        raise Mismatch("skip_ignored changes the gradient")
    meters = [timing.loop_timer([partial(gradient, skip)] * 4, device) for skip in (True, False)]
    skipping, not_skipping = (1e3 * seconds for seconds in timing.medians(*meters))
    label = f"frozen head and loss, {case.model}, {rows}×{length} tokens, 75% ignored"
    return [Result(NAME, label, "ms", skipping, note=f"{not_skipping:.1f} ms without skip_ignored")]
