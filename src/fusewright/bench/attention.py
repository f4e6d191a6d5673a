"""Attention over long sequences, beside what PyTorch offers for each pattern."""

import random
from collections.abc import Callable
from functools import partial
from itertools import accumulate
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.flex_attention import create_block_mask, flex_attention

from fusewright.bench import timing
from fusewright.bench.race import Race, verify, with_backward
from fusewright.bench.results import Job, Mismatch, Result
from fusewright.ops.attention import attention
from fusewright.ops.attention.spec import inputs
from fusewright.runtime.backend import backend, requested_backend, uses_kernels
from fusewright.runtime.spec import Random

NAME, HEADS, KV_HEADS, CHANNELS = "attention", 32, 8, 128
PATTERNS = {"causal": (4, 4096), "window": (1, 16_384), "packed": (1, 16_384)}  # batch, tokens
WINDOW, DOCUMENTS = 1024, (100, 2000)
CPU_DIVISOR = 64  # of every length

Attend = Callable[[Tensor, Tensor, Tensor], Tensor]


def jobs(dtype: torch.dtype, device: torch.device, rivals: bool) -> list[Job]:
    timed = [Job(f"{name} attention", partial(_time, name, dtype, device, rivals)) for name in PATTERNS]
    return timed + [Job("attention's memory", partial(_growth, dtype, device))] * (device.type == "cuda")


def pattern(name: str, device: torch.device) -> tuple[tuple[int, ...], dict[str, Any], Tensor]:
    """The shape, our options, and the first key that each query sees."""
    divisor = 1 if device.type == "cuda" else CPU_DIVISOR
    batch, tokens = PATTERNS[name][0], PATTERNS[name][1] // divisor
    options: dict[str, Any] = {"causal": True}
    positions = torch.arange(tokens, device=device, dtype=torch.int32)
    starts = torch.zeros_like(positions)
    if name == "window":
        options["window"] = WINDOW // divisor
        starts = (positions - options["window"] + 1).clamp(min=0)
    elif name == "packed":
        draw = random.Random(0)
        ends = accumulate(draw.randint(*DOCUMENTS) // divisor for _ in range(tokens))
        borders = options["cu_seqlens"] = positions.new_tensor([0, *(e for e in ends if e < tokens), tokens])
        starts = borders[torch.searchsorted(borders, positions, right=True) - 1]
    return (batch, HEADS, KV_HEADS, tokens, tokens, CHANNELS), options, starts


def _rivals(name: str, starts: Tensor, dtype: torch.dtype) -> dict[str, Attend]:
    """Masks are made beforehand, as one serves every layer."""
    tokens, device, on_gpu = len(starts), starts.device, starts.is_cuda
    plain = partial(F.scaled_dot_product_attention, is_causal=True, enable_gqa=True)
    if name == "causal":
        if not on_gpu or dtype == torch.float32:
            return {"eager": plain}
        kinds = {"flash 2": SDPBackend.FLASH_ATTENTION, "cuDNN": SDPBackend.CUDNN_ATTENTION}
        return {rival: sdpa_kernel(kind)(plain) for rival, kind in kinds.items()}

    def sees(batch: Any, head: Any, query: Tensor, key: Tensor) -> Tensor:
        first = query - (WINDOW - 1) if name == "window" and on_gpu else starts[query]
        return (key <= query) & (key >= first)

    positions = torch.arange(tokens, device=device)
    dense = torch.zeros(tokens, tokens, dtype=dtype, device=device)
    dense.masked_fill_(~sees(0, 0, positions[:, None], positions), -torch.inf)

    def masked(q: Tensor, *others: Tensor) -> Tensor:  # with a mask, grouped heads can mean the unfused path
        k, v = (x.repeat_interleave(HEADS // KV_HEADS, 1) for x in others)
        return F.scaled_dot_product_attention(q, k, v, dense)

    if not on_gpu:
        return {"masked": masked}
    torch.compiler.reset()
    blocks, flex = create_block_mask(sees, None, None, tokens, tokens, device), torch.compile(flex_attention)
    return {"masked": masked, "flex": partial(flex, block_mask=blocks, enable_gqa=True)}


def _time(name: str, dtype: torch.dtype, device: torch.device, rivals: bool) -> list[Result]:
    shape, options, starts = pattern(name, device)
    args, fused = inputs(Random(dtype, device), *shape), uses_kernels(NAME, device, dtype)
    upstream = [torch.randn_like(args[0])]
    contenders: dict[str, Any] = {
        "ours": partial(attention, **options),
        **(_rivals(name, starts, dtype) if rivals else {}),
    }
    seen = int((torch.arange(1, len(starts) + 1, device=device) - starts).sum())
    flops, results = 4 * shape[0] * HEADS * CHANNELS * seen, []
    for path in ("triton", "auto") if fused and device.type == "cuda" else (requested_backend(),):
        with backend(path):
            _verify(name, contenders, args, options)
            for backward in (False, True):
                calls = {who: partial(attend, *args) for who, attend in contenders.items()}
                if path == "auto" and "flex" in calls:  # the race before has shown which is the best rival
                    del calls["masked"]
                if backward:
                    calls = {who: partial(with_backward, call, args, upstream) for who, call in calls.items()}
                work = flops * (3.5 if backward else 1)
                aimed = device.type == "cuda" and fused and dtype == torch.bfloat16
                race = Race(
                    NAME,
                    f"{name}, {shape[0]}×{shape[3]} tokens{', with backward' * backward}",
                    device,
                    backward,
                    timing.ceiling(device, dtype).least_time(0, work),
                    _targets(path, backward) if aimed else {},
                    f"{path if fused else 'reference path'}; {work / 1e9:,.0f} GFLOP",
                )
                results += race.run(
                    {who: [call] * (1 if who == "masked" else 4) for who, call in calls.items()}
                )
    return results


def _targets(path: str, backward: bool) -> dict[str, float]:
    if path == "auto":
        return {"device": 0.97, "loop": 0.97}
    return {"device, flash 2": 1.25 if backward else 1.5, "device, flex": 1.1, "device, masked": 4}


def _verify(name: str, contenders: dict[str, Any], args: tuple[Tensor, ...], options: dict[str, Any]) -> None:
    """One group of heads against float64, and all of them against each rival."""
    for arg in args:
        arg.requires_grad_()
    group = [arg[:1, : arg.shape[1] // KV_HEADS].detach().requires_grad_() for arg in args]
    verify(f"{name} attention", attention, *group, **options)
    with torch.no_grad():
        outputs = {who: attend(*args) for who, attend in contenders.items()}
    for who, out in outputs.items():
        if not torch.allclose(outputs["ours"], out, rtol=0.02, atol=0.02):
            raise Mismatch(f"our {name} attention is not that of {who}")


def _growth(dtype: torch.dtype, device: torch.device) -> list[Result]:
    peaks, fused = [], uses_kernels(NAME, device, dtype)
    for tokens in (4096, 40_960):
        args = inputs(Random(dtype, device), 1, HEADS, KV_HEADS, tokens, tokens, CHANNELS)
        leaves, upstream = [arg.requires_grad_() for arg in args], [torch.randn_like(args[0])]
        call = partial(with_backward, partial(attention, *args, causal=True), leaves, upstream)
        with backend("triton" if fused else "reference"):
            peaks.append(timing.memory_meter([call], device)())
    case, note = "memory at 10× the length, with backward", f"{peaks[0] / 2**20:,.0f} MiB at 4096 tokens"
    return [Result(NAME, case, "×", peaks[1] / peaks[0], target=11, note=note)]
