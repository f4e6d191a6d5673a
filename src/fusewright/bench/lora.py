"""A LoRA step as PEFT sets it up: rank 16 on every projection, float32 adapters, autocast and fused AdamW."""

import contextlib
import gc
import importlib.util
import math
from collections.abc import Iterator
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fusewright.bench import liger
from fusewright.bench.results import Job, Mismatch, Result
from fusewright.bench.shapes import SHAPES, TINY, random_model
from fusewright.bench.training import Step, compile_layers, measure_step
from fusewright.hf import patch
from fusewright.runtime.backend import uses_kernels
from fusewright.runtime.spec import Random

NAME = "lora"


class Case(NamedTuple):
    model: str
    batch: tuple[int, int]
    checkpointing: bool
    targets: dict[str, float]  # by unit; "speed-up" is over the fastest baseline

    @property
    def label(self) -> str:
        suffix = ", checkpointing" * self.checkpointing
        return f"step, {self.model}, {'×'.join(map(str, self.batch))} tokens{suffix}"


CASES = (
    Case("qwen2.5-1.5b", (4, 2048), False, {"ms": 135.0, "MiB": 16.0 * 1024}),
    Case("qwen2.5-1.5b", (4, 2048), True, {"ms": 190.0, "MiB": 4.9 * 1024}),
    Case("qwen2.5-1.5b", (2, 512), False, {"ms": 60.0}),
    Case("gemma-4-e2b", (4, 2048), False, {"speed-up": 1.3}),
)
_STAND_INS = {"qwen2.5-1.5b": "tiny-llama", "gemma-4-e2b": "tiny-gemma4"}  # without a GPU


def jobs(dtype: torch.dtype, device: torch.device, baselines: bool) -> list[Job]:
    if importlib.util.find_spec("peft") is None:
        raise ValueError("`bench lora` needs PEFT: pip install peft")
    cases = list(CASES)
    if device.type != "cuda":
        cases = [Case(_STAND_INS[c.model], (c.batch[0], 16), c.checkpointing, {}) for c in cases]
    return [Job(f"LoRA {case.label}", partial(_time, case, dtype, device, baselines)) for case in cases]


def with_lora(model: Any) -> Any:
    """Its adapters are seeded and not zero, so that they matter to the first loss."""
    peft = importlib.import_module("peft")  # like Liger, it is no dependency of ours
    adapted = peft.get_peft_model(model, peft.LoraConfig(r=16, target_modules="all-linear"))
    generator = torch.Generator(model.device).manual_seed(0)
    for parameter in adapted.parameters():
        if parameter.requires_grad:
            parameter.data.normal_(0.0, 0.3 * parameter.shape[1] ** -0.5, generator=generator)
    return adapted.train()


@contextlib.contextmanager
def _lora_step(name: str, case: Case, dtype: torch.dtype, device: torch.device) -> Iterator[Step]:
    settings = (SHAPES | TINY)[case.model]
    ids = Random(dtype, device).labels(math.prod(case.batch), settings["vocab_size"]).view(case.batch)
    model = with_lora(base := random_model(settings, dtype, device))
    if case.checkpointing:
        model.gradient_checkpointing_enable({"use_reentrant": False})
    if name == "ours":
        patch(model)
    elif name == "compiled":
        compile_layers(base)
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], 1e-5, fused=True)

    def step() -> Tensor:
        with torch.autocast(device.type, dtype) if dtype.itemsize == 2 else contextlib.nullcontext():
            loss = model(input_ids=ids, labels=ids, use_cache=False).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss.detach()

    with liger.patched(base) if name == "liger" else contextlib.nullcontext():
        yield step


def _measure(
    name: str, case: Case, dtype: torch.dtype, device: torch.device
) -> tuple[float, dict[str, float]]:
    """The first loss, and the measurements by unit."""
    gc.collect()
    torch.cuda.empty_cache()
    with _lora_step(name, case, dtype, device) as step:
        return step().item(), measure_step(step, device)


def _time(case: Case, dtype: torch.dtype, device: torch.device, baselines: bool) -> list[Result]:
    loss, ours = _measure("ours", case, dtype, device)
    fused, rivals = uses_kernels(NAME, device, dtype), {}
    notes = [] if fused else ["reference path"]
    has_liger = liger.can_patch((SHAPES | TINY)[case.model]["model_type"], device)
    for name in ["eager", "compiled", *["liger"] * has_liger] if baselines else []:
        try:
            their_loss, rivals[name] = _measure(name, case, dtype, device)
        except torch.OutOfMemoryError:
            notes.append(f"{name} ran out of memory")
            continue
        if not math.isclose(loss, their_loss, rel_tol=0.02):
            raise Mismatch(f"our first loss is {loss}, but {name} gives {their_loss}")
    targets = dict(case.targets) if fused and dtype == torch.bfloat16 else {}
    if "speed-up" in targets and rivals:
        targets["ms"] = min(rival["ms"] for rival in rivals.values()) / targets["speed-up"]
    results = []
    for unit, value in ours.items():
        others = {name: rival[unit] for name, rival in rivals.items()}
        results.append(
            Result(NAME, case.label, unit, value, others, None, targets.get(unit), "; ".join(notes))
        )
    return results
