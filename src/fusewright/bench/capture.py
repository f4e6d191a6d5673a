"""Whole training steps that are bound by the host, through `capture`. The baselines are captured too."""

import importlib.util
import math
from collections.abc import Callable, Mapping
from functools import partial

import torch
from torch import Tensor, nn

from fusewright.bench import lora, pinn, timing
from fusewright.bench.harness import fresh_compiler
from fusewright.bench.lora_step import LoraStep
from fusewright.bench.results import Job, Mismatch, Result
from fusewright.bench.training import compile_layers, free_memory, measure_step
from fusewright.graphs import WARMUP_CALLS, capture
from fusewright.hf import patch
from fusewright.nn import FusedFFN
from fusewright.ops.ffn.spec import eager as plain_ffn
from fusewright.runtime.backend import uses_kernels

NAME = "capture"

NUM_BLOCKS, BATCH, INTERMEDIATE_SIZE = 12, (2, 256, 128), 512
NUM_POINTS = 1024
LORA_CASE = lora.Case("qwen2.5-1.5b", (2, 512), False)
CHECKED_CALLS = WARMUP_CALLS + 3

Step = Callable[[Tensor], Tensor]


def jobs(dtype: torch.dtype, device: torch.device, baselines: bool) -> list[Job]:
    small = [
        Job("captured FFN step", partial(_time_ffn, device, baselines)),
        Job("captured PINN step", partial(_time_pinn, device, baselines)),
    ]
    if device.type != "cuda" or importlib.util.find_spec("peft") is None:
        return small
    return [*small, Job("captured LoRA step", partial(_time_lora, dtype, device, baselines))]


def _training_step(loss: pinn.Loss) -> Step:
    optimizer = torch.optim.Adam(loss.parameters, 1e-4, fused=True, capturable=loss.parameters[0].is_cuda)

    def step(x: Tensor) -> Tensor:
        optimizer.zero_grad()
        (value := loss.compute(x)).backward()
        optimizer.step()
        return value.detach()

    return step


def _check(losses: Mapping[str, float], tolerance: float) -> None:
    for name, loss in losses.items():
        if not math.isclose(loss, losses["ours"], rel_tol=tolerance):
            raise Mismatch(f"our loss in step {CHECKED_CALLS} is {losses['ours']}, but {name} gives {loss}")


def _label(name: str) -> str:
    return name if name == "ours" else f"{name} captured"


def _time_small(case: str, losses: Callable[[], dict[str, pinn.Loss]], x: Tensor) -> Result:
    """`losses` gives each implementation a fresh copy of the same network."""
    steps = {name: _training_step(loss) for name, loss in losses().items() if name == "eager"}
    steps |= {_label(name): capture(_training_step(loss)) for name, loss in losses().items()}
    _check({name: [step(x).item() for _ in range(CHECKED_CALLS)][-1] for name, step in steps.items()}, 1e-3)
    passes = [timing.truncate_calls([partial(step, x)] * 64, x.device) for step in steps.values()]
    seconds = timing.medians(*[timing.loop_timer(calls, x.device) for calls in passes])
    times = {name: 1e6 * value for name, value in zip(steps, seconds, strict=True)}
    note = "" if uses_kernels(NAME, x.device, x.dtype) else "reference path"
    return Result(NAME, f"{case}, loop", "µs", times.pop("ours"), times, note=note)


def _ffn_losses(num_blocks: int, device: torch.device, baselines: bool) -> dict[str, pinn.Loss]:
    def loss(forward: Callable[[nn.Sequential, Tensor], Tensor]) -> pinn.Loss:
        torch.manual_seed(0)
        model = nn.Sequential(
            *[FusedFFN(BATCH[-1], INTERMEDIATE_SIZE, device=device) for _ in range(num_blocks)]
        )
        return pinn.Loss(partial(forward, model), list(model.parameters()))

    def plain(model: nn.Sequential, x: Tensor) -> Tensor:
        for block in model:
            w1, b1, w2, b2 = block.parameters()
            x = plain_ffn(x, w1, b1, w2, b2)
        return x.square().mean()

    losses = {"ours": loss(lambda model, x: model(x).square().mean())}
    if baselines:
        losses |= {"eager": loss(plain), "compiled": loss(partial(fresh_compiler(), plain))}
    return losses


def _time_ffn(device: torch.device, baselines: bool) -> list[Result]:
    num_blocks = NUM_BLOCKS if device.type == "cuda" else 2
    case = f"step, {num_blocks} FFN blocks, {'×'.join(map(str, BATCH))}→{INTERMEDIATE_SIZE}, float32"
    losses = partial(_ffn_losses, num_blocks, device, baselines)
    return [_time_small(case, losses, torch.randn(BATCH, device=device))]


def _time_pinn(device: torch.device, baselines: bool) -> list[Result]:
    num_points = NUM_POINTS if device.type == "cuda" else 64
    x = torch.linspace(0, 1, num_points, device=device)[:, None]
    return [_time_small(f"step, PINN, {num_points} points", partial(pinn.losses, x, baselines), x)]


def _measure_lora(name: str, dtype: torch.dtype, device: torch.device) -> tuple[float, float]:
    """The loss after a few steps, and the time of a step in ms."""
    free_memory()
    model, ids = lora.model_and_batch(LORA_CASE, dtype, device)
    if name == "ours":
        patch(model)
    elif name.startswith("compiled"):
        compile_layers(model.get_base_model())
    plain = LoraStep(model, ids, dtype)
    plain.optimizer = torch.optim.AdamW(plain.adapters, 1e-5, fused=True, capturable=name != "eager")
    # While capturing, transformers would build a mask, which costs the baselines FlashAttention.
    options = {} if name == "ours" else {"attention_mask": {"full_attention": None}}
    step = partial(plain if name == "eager" else capture(plain), **options)
    return [step().item() for _ in range(CHECKED_CALLS)][-1], measure_step(step, device)["ms"]


def _time_lora(dtype: torch.dtype, device: torch.device, baselines: bool) -> list[Result]:
    names = ["ours", *["eager", "eager captured", "compiled captured"] * baselines]
    measured = {name: _measure_lora(name, dtype, device) for name in names}
    _check({name: loss for name, (loss, _) in measured.items()}, 0.02)
    times = {name: time for name, (_, time) in measured.items()}
    return [Result(NAME, f"LoRA {LORA_CASE.label}", "ms", times.pop("ours"), times)]
