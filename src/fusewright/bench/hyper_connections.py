"""Hyper-connections as a model uses them: a deep stack of `StreamMix`, and `mhc_pre` with `mhc_post`."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from fusewright.bench import liger, timing
from fusewright.bench.harness import Benchmark, fresh_compiler, random_grad_outputs, verify, with_backward
from fusewright.bench.results import Job, Result
from fusewright.bench.timing import Call
from fusewright.nn import StreamMix
from fusewright.ops import mhc_post, mhc_pre, sinkhorn, stream_mix
from fusewright.ops.mhc_post import spec as post_spec
from fusewright.ops.mhc_pre import spec as pre_spec
from fusewright.ops.sinkhorn import spec as sinkhorn_spec
from fusewright.ops.stream_mix import spec as mix_spec
from fusewright.runtime.backend import uses_kernels
from fusewright.runtime.spec import Random

NAME, NUM_MODULES, SHAPE = "hyper_connections", 96, (8192, 4, 4096)


def jobs(dtype: torch.dtype, device: torch.device, baselines: bool) -> list[Job]:
    all_jobs = [
        Job(f"{NUM_MODULES} StreamMix", partial(_time_stack, backward, device, baselines))
        for backward in (False, True)
    ]
    if device.type == "cuda":  # minutes of work for a CPU
        all_jobs += [
            Job("mhc_pre and mhc_post", partial(_time_pre_post, backward, dtype, fn_dtype, device, baselines))
            for fn_dtype in dict.fromkeys((dtype, torch.float32))
            for backward in (False, True)
        ]
    return all_jobs


def _mix_with(
    normalise: Callable[..., Tensor],
    mix: Callable[..., Tensor],
    x: Tensor,
    transformed: Tensor,
    res_logits: Tensor,
    pre_logits: Tensor,
    post_logits: Tensor,
) -> Tensor:
    return mix(x, transformed, normalise(res_logits), pre_logits.softmax(0), post_logits.softmax(0))


def _time_stack(backward: bool, device: torch.device, baselines: bool) -> list[Result]:
    on_gpu, fused = device.type == "cuda", uses_kernels(NAME, device, torch.float32)
    tokens, num_streams, hidden_size = mix_spec.SMALL
    shape = (tokens if on_gpu else 16, num_streams, hidden_size)
    x, transformed, _h_res, _h_pre, _h_post = (
        t.requires_grad_(backward) for t in mix_spec.inputs(Random(torch.float32, device), *shape)
    )
    modules = [StreamMix(num_streams, device=device) for _ in range(NUM_MODULES)]
    logits = [tuple(module.parameters()) for module in modules]
    verify("StreamMix", partial(_mix_with, sinkhorn, stream_mix), x, transformed, *logits[0])

    def run_stack(layers: list[Callable[..., Tensor]]) -> Tensor:
        streams = x
        for layer in layers:
            streams = layer(streams, transformed)
        return streams

    def with_logits(function: Callable[..., Tensor]) -> list[Callable[..., Tensor]]:
        return [partial(lambda bound, *args: function(*args, *bound), layer) for layer in logits]

    calls: dict[str, Call] = {"ours": partial(run_stack, list(modules))}
    if baselines:
        plain = partial(_mix_with, sinkhorn_spec.eager, mix_spec.eager)
        calls["eager"] = partial(run_stack, with_logits(plain))
        compiled = partial(fresh_compiler(), plain)  # one module, not the whole stack
        calls["compiled"] = partial(run_stack, with_logits(compiled))
    if backward:
        leaves = [x, transformed, *[p for layer in logits for p in layer]]
        grad_outputs = random_grad_outputs(x)
        calls = {name: partial(with_backward, call, leaves, grad_outputs) for name, call in calls.items()}
    case = f"{NUM_MODULES} StreamMix, {'×'.join(map(str, shape))}, float32{', with backward' * backward}"
    benchmark = Benchmark(NAME, case, device, backward, note="" if fused else "reference path")
    return benchmark.run({name: [call] for name, call in calls.items()})


def _ours(x: Tensor, *parameters: Tensor) -> Tensor:
    post, comb, collapsed, streams = mhc_pre(x, *parameters)
    return mhc_post(streams, collapsed, post, comb)


def _compiled_baseline(x: Tensor, *parameters: Any) -> Tensor:
    post, comb, collapsed, _ = pre_spec.eager(x, *parameters)
    return post_spec.eager(x, collapsed, post, comb)


def _eager_baseline(x: Tensor, *parameters: Any) -> Tensor:
    post, comb, collapsed, _ = pre_spec.eager(x, *parameters)
    return comb.to(x.dtype).mT @ x + post.to(x.dtype)[..., None] * collapsed[..., None, :]


def _time_pre_post(
    backward: bool, dtype: torch.dtype, fn_dtype: torch.dtype, device: torch.device, baselines: bool
) -> list[Result]:
    """`mhc_pre` and `mhc_post` with the identity as their branch."""
    tokens, n, hidden_size = SHAPE
    x, fn, scale, base = pre_spec.inputs(Random(dtype, device), *SHAPE)
    args = [t.requires_grad_(backward) for t in (x.unflatten(0, (4, -1)), fn.to(fn_dtype), scale, base)]
    verify("mhc_pre and mhc_post", _ours, *args)

    calls: dict[str, tuple[Call, list[Tensor]]] = {"ours": (partial(_ours, *args), args)}
    if baselines:
        calls["eager"] = partial(_eager_baseline, *args), args
        calls["compiled"] = partial(fresh_compiler(), _compiled_baseline, *args), args
    if baselines and liger.is_installed(device) and fn_dtype.itemsize == 2:
        from liger_kernel.transformers import LigerMHC

        module = LigerMHC(nn.Identity(), hc=n, c=hidden_size, phi_dtype=fn_dtype).to(device)
        calls["liger"] = partial(module, args[0]), [args[0], *module.parameters()]
    grad_outputs = random_grad_outputs(args[0])
    passes = {
        name: [partial(with_backward, call, leaves, grad_outputs) if backward else call] * 4
        for name, (call, leaves) in calls.items()
    }
    # The forward pass reads the streams twice and writes them once; the backward, three times and once.
    rows_moved = (3 * n + 2) + backward * (4 * n + 3)
    nbytes = rows_moved * tokens * hidden_size * dtype.itemsize
    roofline_time = timing.roofline(device, dtype).min_time(nbytes, 0)
    fused = uses_kernels(NAME, device, dtype)
    case = f"pre and post, {'×'.join(map(str, SHAPE))}"
    case += ", float32 fn" * (fn_dtype != dtype) + ", with backward" * backward
    note = "" if fused else "reference path"
    return Benchmark(NAME, case, device, backward, roofline_time, note).run(passes)
