"""Fine-tuning: a whole step of a transformers model, and the optimizer alone."""

import contextlib
import gc
import math
import statistics
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor

from fusewright.bench import liger, timing
from fusewright.bench.harness import Benchmark
from fusewright.bench.results import Job, Mismatch, Result
from fusewright.optim import AdamW
from fusewright.runtime.backend import uses_kernels
from fusewright.runtime.spec import Random

NAME, MODEL, BATCH = "training", "qwen2.5-1.5b", (4, 2048)

Step = Callable[..., Tensor]  # returns the loss and the gradient norm


def jobs(dtype: torch.dtype, device: torch.device, baselines: bool) -> list[Job]:
    return [
        Job("clip and AdamW", partial(_time_optimizer, device, baselines)),
        Job("training step", partial(_time_training_step, dtype, device, baselines)),
    ]


def _our_update(params: list[Tensor], lr: float) -> Callable[[], Any]:
    optimizer = AdamW(params, lr, max_grad_norm=1.0)
    return lambda: optimizer.step() or optimizer.grad_norm


def _pytorch_update(params: list[Tensor], lr: float) -> Callable[[], Any]:
    optimizer = torch.optim.AdamW(params, lr, fused=True, capturable=params[0].is_cuda)

    def step() -> Tensor:
        norm = torch.nn.utils.clip_grad_norm_(params, 1.0)
        optimizer.step()
        return norm

    return step


def _time_optimizer(device: torch.device, baselines: bool) -> list[Result]:
    count, size = (128, 2048) if device.type == "cuda" else (8, 256)
    steps, updated = {}, []
    for name, make in (("ours", _our_update), ("eager", _pytorch_update)):
        random = Random(torch.float32, device)
        params = [random(size, size) for _ in range(count)]
        for param in params:
            param.grad = random(size, size)
        steps[name] = make(params, 1e-3)
        steps[name]()
        updated.append(params[-1])
    ours, baseline = updated
    if not torch.allclose(ours, baseline, rtol=1e-6, atol=1e-6):
        raise Mismatch("AdamW's step is not PyTorch's")
    fused = uses_kernels(NAME, device, torch.float32)
    roofline_time = timing.roofline(device, torch.float32).min_time(8 * 4 * count * size**2, 0)
    case, note = f"clip and AdamW, {count} × {size}², float32", "" if fused else "reference path"
    benchmark = Benchmark(NAME, case, device, False, roofline_time, note)
    return benchmark.run({name: [step] * 4 for name, step in steps.items() if baselines or name == "ours"})


def free_memory() -> None:
    gc.collect()
    torch.cuda.empty_cache()


def compile_layers(model: Any) -> None:
    """Each decoder layer, and the loss."""
    torch.compiler.reset()
    for layer in model.model.layers:
        layer.compile(dynamic=False)
    model.loss_function = torch.compile(model.loss_function)


@contextlib.contextmanager
def _training_step(name: str, settings: dict[str, Any], dtype: torch.dtype, ids: Tensor) -> Iterator[Step]:
    from fusewright.bench.shapes import random_model
    from fusewright.hf import patch

    model = random_model(settings, dtype, ids.device).train()
    if name == "ours":
        patch(model)
    elif name == "compiled":
        compile_layers(model)
    update = (_our_update if name == "ours" else _pytorch_update)(list(model.parameters()), 1e-5)

    def step(**options: Any) -> Tensor:
        (loss := model(input_ids=ids, labels=ids, use_cache=False, **options).loss).backward()
        norm = update()
        model.zero_grad()
        return torch.stack([loss.detach().float(), norm.float()])

    with liger.patched(model) if name == "liger" else contextlib.nullcontext():
        yield step


def measure_step(step: Step, device: torch.device) -> dict[str, float]:
    """The steps are timed in pairs, so that the host can run ahead as it does in training."""
    step()
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
    times = [timing.wall_time(lambda: (step(), step()), device) / 2 for _ in range(5)]
    peak = {"MiB": torch.cuda.max_memory_allocated(device) / 2**20} if device.type == "cuda" else {}
    return {"ms": 1e3 * statistics.median(times), **peak}


def _time_training_step(dtype: torch.dtype, device: torch.device, baselines: bool) -> list[Result]:
    """One model at a time, as they would not fit together. Each starts from the same weights."""
    from fusewright.bench.shapes import SHAPES, TINY

    on_gpu = device.type == "cuda"
    label, settings, shape = (
        (MODEL, SHAPES[MODEL], BATCH) if on_gpu else ("tiny-llama", TINY["tiny-llama"], (2, 64))
    )
    ids = Random(dtype, device).labels(math.prod(shape), settings["vocab_size"]).view(shape)
    measurements, first_step, fused = {}, {}, uses_kernels(NAME, device, dtype)
    note = "" if fused else "reference path"
    names = ["eager", "compiled", *["liger"] * liger.is_installed(device)] if baselines else []
    for name in ("ours", *names):
        free_memory()
        with _training_step(name, settings, dtype, ids) as step:
            first_step[name] = step()
            if not torch.allclose(first_step["ours"], first_step[name], rtol=0.02):
                got, expected = first_step["ours"].tolist(), first_step[name].tolist()
                raise Mismatch(f"our first loss and gradient norm are {got}, but {name} gives {expected}")
            measurements[name] = measure_step(step, device)
            if name == "liger":
                best = liger.fastest_chunking(lambda size, step=step: step(chunk_mem_const=size), device)  # type: ignore[misc]
                measurements["liger tuned"] = measure_step(partial(step, chunk_mem_const=best), device)
                note = f"chunk_mem_const={best}"
        del step
    case, ours = f"step, {label}, {'×'.join(map(str, shape))} tokens", measurements.pop("ours")
    return step_results(NAME, case, ours, measurements, note)


def step_results(
    name: str, case: str, ours: Mapping[str, float], rivals: Mapping[str, Mapping[str, float]], note: str
) -> list[Result]:
    """One for each unit that `measure_step` gave."""
    return [
        Result(name, case, unit, value, {n: r[unit] for n, r in rivals.items() if unit in r}, note=note)
        for unit, value in ours.items()
    ]
