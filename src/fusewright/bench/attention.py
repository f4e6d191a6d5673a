"""Long-sequence attention against PyTorch's implementations, for each mask pattern."""

import random
from collections.abc import Callable
from functools import partial
from itertools import accumulate
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.flex_attention import create_block_mask, flex_attention

from fusewright.bench import timing
from fusewright.bench.harness import Benchmark, verify, with_backward
from fusewright.bench.results import Job, Mismatch, Result
from fusewright.ops.attention import attention
from fusewright.ops.attention.spec import inputs
from fusewright.runtime.backend import backend, requested_backend, uses_kernels
from fusewright.runtime.spec import Random

NAME, NUM_HEADS, NUM_KV_HEADS, HEAD_DIM = "attention", 32, 8, 128
PATTERNS = {"causal": (4, 4096), "window": (1, 16_384), "packed": (1, 16_384)}  # batch, seq_len
WINDOW, SEQ_LEN_RANGE = 1024, (100, 2000)  # the range is that of packed sequences
CPU_DIVISOR = 64  # every length is divided by this on a CPU

Attend = Callable[[Tensor, Tensor, Tensor], Tensor]


class Problem(NamedTuple):
    batch: int
    seq_len: int
    options: dict[str, Any]  # for `attention`
    first_keys: Tensor  # for each query, the first key that it attends to


def jobs(dtype: torch.dtype, device: torch.device, baselines: bool) -> list[Job]:
    timed = [Job(f"{name} attention", partial(_time, name, dtype, device, baselines)) for name in PATTERNS]
    if device.type == "cuda":
        timed.append(Job("attention's memory", partial(_memory_scaling, dtype, device)))
    return timed


def make_problem(name: str, device: torch.device) -> Problem:
    divisor = 1 if device.type == "cuda" else CPU_DIVISOR
    batch, seq_len = PATTERNS[name]
    seq_len //= divisor
    options: dict[str, Any] = {"causal": True}
    positions = torch.arange(seq_len, device=device, dtype=torch.int32)
    first_keys = torch.zeros_like(positions)
    if name == "window":
        options["window"] = WINDOW // divisor
        first_keys = (positions - options["window"] + 1).clamp(min=0)
    elif name == "packed":
        rng = random.Random(0)
        ends = accumulate(rng.randint(*SEQ_LEN_RANGE) // divisor for _ in range(seq_len))
        cu_seqlens = positions.new_tensor([0, *(end for end in ends if end < seq_len), seq_len])
        options["cu_seqlens"] = cu_seqlens
        first_keys = cu_seqlens[torch.searchsorted(cu_seqlens, positions, right=True) - 1]
    return Problem(batch, seq_len, options, first_keys)


def _qkv(batch: int, seq_len: int, dtype: torch.dtype, device: torch.device) -> tuple[Tensor, ...]:
    return inputs(Random(dtype, device), batch, NUM_HEADS, NUM_KV_HEADS, seq_len, seq_len, HEAD_DIM)


def _baselines(name: str, first_keys: Tensor, dtype: torch.dtype) -> dict[str, Attend]:
    """Masks are built outside the timing, since a model shares one across its layers."""
    seq_len, device, on_gpu = len(first_keys), first_keys.device, first_keys.is_cuda
    sdpa = partial(F.scaled_dot_product_attention, is_causal=True, enable_gqa=True)
    if name == "causal":
        if not on_gpu or dtype == torch.float32:
            return {"eager": sdpa}
        sdpa_backends = {"flash 2": SDPBackend.FLASH_ATTENTION, "cuDNN": SDPBackend.CUDNN_ATTENTION}
        return {baseline: sdpa_kernel(kind)(sdpa) for baseline, kind in sdpa_backends.items()}

    def mask_mod(batch: Any, head: Any, query: Tensor, key: Tensor) -> Tensor:
        first = query - (WINDOW - 1) if name == "window" and on_gpu else first_keys[query]
        return (key <= query) & (key >= first)

    positions = torch.arange(seq_len, device=device)
    dense = torch.zeros(seq_len, seq_len, dtype=dtype, device=device)
    dense.masked_fill_(~mask_mod(0, 0, positions[:, None], positions), -torch.inf)

    def masked(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        # Repeat the KV heads: GQA with a mask can fall back to the unfused path.
        k, v = (x.repeat_interleave(NUM_HEADS // NUM_KV_HEADS, 1) for x in (k, v))
        return F.scaled_dot_product_attention(q, k, v, dense)

    if not on_gpu:
        return {"masked": masked}
    torch.compiler.reset()
    block_mask = create_block_mask(mask_mod, None, None, seq_len, seq_len, device)
    flex = torch.compile(flex_attention)
    return {"masked": masked, "flex": partial(flex, block_mask=block_mask, enable_gqa=True)}


def _time(name: str, dtype: torch.dtype, device: torch.device, baselines: bool) -> list[Result]:
    batch, seq_len, options, first_keys = make_problem(name, device)
    args, fused = _qkv(batch, seq_len, dtype, device), uses_kernels(NAME, device, dtype)
    grad_outputs = [torch.randn_like(args[0])]
    implementations: dict[str, Any] = {
        "ours": partial(attention, **options),
        **(_baselines(name, first_keys, dtype) if baselines else {}),
    }
    num_scores = int((torch.arange(1, len(first_keys) + 1, device=device) - first_keys).sum())
    flops, results = 4 * batch * NUM_HEADS * HEAD_DIM * num_scores, []
    for path in ("triton", "auto") if fused and device.type == "cuda" else (requested_backend(),):
        with backend(path):
            _verify(name, implementations, args, options)
            for backward in (False, True):
                calls = {impl: partial(attend, *args) for impl, attend in implementations.items()}
                if path == "auto" and "flex" in calls:  # the triton run has shown flex to be faster
                    del calls["masked"]
                if backward:
                    calls = {
                        impl: partial(with_backward, call, args, grad_outputs) for impl, call in calls.items()
                    }
                total_flops = flops * (3.5 if backward else 1)
                benchmark = Benchmark(
                    NAME,
                    f"{name}, {batch}×{seq_len} tokens{', with backward' * backward}",
                    device,
                    backward,
                    timing.roofline(device, dtype).min_time(0, total_flops),
                    f"{path if fused else 'reference path'}; {total_flops / 1e9:,.0f} GFLOP",
                )
                results += benchmark.run(
                    {impl: [call] * (1 if impl == "masked" else 4) for impl, call in calls.items()}
                )
    return results


def _verify(
    name: str, implementations: dict[str, Any], args: tuple[Tensor, ...], options: dict[str, Any]
) -> None:
    """Check one GQA group against float64, and all heads against each baseline."""
    for arg in args:
        arg.requires_grad_()
    group = [arg[:1, : arg.shape[1] // NUM_KV_HEADS].detach().requires_grad_() for arg in args]
    verify(f"{name} attention", attention, *group, **options)
    with torch.no_grad():
        outputs = {impl: attend(*args) for impl, attend in implementations.items()}
    for impl, out in outputs.items():
        if not torch.allclose(outputs["ours"], out, rtol=0.02, atol=0.02):
            raise Mismatch(f"our {name} attention is not that of {impl}")


def _memory_scaling(dtype: torch.dtype, device: torch.device) -> list[Result]:
    peaks, fused = [], uses_kernels(NAME, device, dtype)
    for seq_len in (4096, 40_960):
        args = _qkv(1, seq_len, dtype, device)
        leaves, grad_outputs = [arg.requires_grad_() for arg in args], [torch.randn_like(args[0])]
        call = partial(with_backward, partial(attention, *args, causal=True), leaves, grad_outputs)
        with backend("triton" if fused else "reference"):
            peaks.append(timing.memory_meter([call], device)())
    short, long = peaks
    case, note = "memory at 10× the length, with backward", f"{short / 2**20:,.0f} MiB at 4096 tokens"
    return [Result(NAME, case, "×", long / short, note=note)]
