"""Hyper-connections as a model uses them: a deep stack of `StreamMix`, and `mhc_pre` with `mhc_post`."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from fusewright.bench import liger, timing
from fusewright.bench.race import Race, compiler, upstream_for, verify, with_backward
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

NAME, MODULES, SHAPE = "hyper_connections", 96, (8192, 4, 4096)

_STACK_TARGETS = {"loop, eager": 8.0, "device, eager": 8.0}
_PAIR_TARGETS = {
    False: {"device, compiled": 1.7, "device, liger": 2.5},
    True: {"device, compiled": 1.9, "device, liger": 6.0, "memory": 1.0},
}


def jobs(dtype: torch.dtype, device: torch.device, rivals: bool) -> list[Job]:
    found = [
        Job(f"{MODULES} StreamMix", partial(_stack, backward, device, rivals)) for backward in (False, True)
    ]
    if device.type == "cuda":  # minutes of work for a CPU
        found += [
            Job("mhc_pre and mhc_post", partial(_pair, backward, dtype, fn_dtype, device, rivals))
            for fn_dtype in dict.fromkeys((dtype, torch.float32))
            for backward in (False, True)
        ]
    return found


def _mix_with(
    normalise: Callable[..., Tensor],
    mix: Callable[..., Tensor],
    x: Tensor,
    transformed: Tensor,
    *logits: Tensor,
) -> Tensor:
    return mix(x, transformed, normalise(logits[0]), logits[1].softmax(0), logits[2].softmax(0))


def _stack(backward: bool, device: torch.device, rivals: bool) -> list[Result]:
    on_gpu, fused = device.type == "cuda", uses_kernels(NAME, device, torch.float32)
    shape = mix_spec.SMALL if on_gpu else (16, *mix_spec.SMALL[1:])
    x, transformed, *_ = (
        t.requires_grad_(backward) for t in mix_spec.inputs(Random(torch.float32, device), *shape)
    )
    modules = [StreamMix(shape[1], device=device) for _ in range(MODULES)]
    logits = [tuple(module.parameters()) for module in modules]
    verify("StreamMix", partial(_mix_with, sinkhorn, stream_mix), x, transformed, *logits[0])

    def through(layers: list[Callable[..., Tensor]]) -> Tensor:
        streams = x
        for layer in layers:
            streams = layer(streams, transformed)
        return streams

    def with_logits(function: Callable[..., Tensor]) -> list[Callable[..., Tensor]]:
        return [partial(lambda own, *args: function(*args, *own), own) for own in logits]

    calls: dict[str, Call] = {"ours": partial(through, list(modules))}
    if rivals:
        plain = partial(_mix_with, sinkhorn_spec.eager, mix_spec.eager)
        calls["eager"] = partial(through, with_logits(plain))
        calls["compiled"] = partial(through, with_logits(partial(compiler(), plain)))  # module by module
    if backward:
        leaves, upstream = [x, transformed, *[p for own in logits for p in own]], upstream_for(x)
        calls = {name: partial(with_backward, call, leaves, upstream) for name, call in calls.items()}
    case = f"{MODULES} StreamMix, {'×'.join(map(str, shape))}, float32{', with backward' * backward}"
    targets, note = _STACK_TARGETS if on_gpu and fused else {}, "" if fused else "reference path"
    return Race(NAME, case, device, backward, None, targets, note).run(
        {n: [call] for n, call in calls.items()}
    )


def _ours(x: Tensor, *parameters: Tensor) -> Tensor:
    post, comb, collapsed, streams = mhc_pre(x, *parameters)
    return mhc_post(streams, collapsed, post, comb)


def _for_compiler(x: Tensor, *parameters: Any) -> Tensor:
    post, comb, collapsed, _ = pre_spec.eager(x, *parameters)
    return post_spec.eager(x, collapsed, post, comb)


def _for_eager(x: Tensor, *parameters: Any) -> Tensor:
    post, comb, collapsed, _ = pre_spec.eager(x, *parameters)
    return comb.to(x.dtype).mT @ x + post.to(x.dtype)[..., None] * collapsed[..., None, :]


def _pair(
    backward: bool, dtype: torch.dtype, fn_dtype: torch.dtype, device: torch.device, rivals: bool
) -> list[Result]:
    """The branch between the two is the identity."""
    (tokens, n, width), (x, fn, scale, base) = SHAPE, pre_spec.inputs(Random(dtype, device), *SHAPE)
    args = [t.requires_grad_(backward) for t in (x.unflatten(0, (4, -1)), fn.to(fn_dtype), scale, base)]
    verify("mhc_pre and mhc_post", _ours, *args)

    calls: dict[str, tuple[Call, list[Tensor]]] = {"ours": (partial(_ours, *args), args)}
    if rivals:
        calls["eager"] = partial(_for_eager, *args), args
        calls["compiled"] = partial(compiler(), _for_compiler, *args), args
    if rivals and liger.is_installed(device) and fn_dtype.itemsize == 2:
        from liger_kernel.transformers import LigerMHC

        module = LigerMHC(nn.Identity(), hc=n, c=width, phi_dtype=fn_dtype).to(device)
        calls["liger"] = partial(module, args[0]), [args[0], *module.parameters()]
    upstream = upstream_for(args[0])
    passes = {
        name: [partial(with_backward, call, leaves, upstream) if backward else call] * 4
        for name, (call, leaves) in calls.items()
    }
    # Forward the streams are read twice and written once, and backward read three times and written once.
    moved = (3 * n + 2) + backward * (4 * n + 3)
    least = timing.ceiling(device, dtype).least_time(moved * tokens * width * dtype.itemsize, 0)
    fused = uses_kernels(NAME, device, dtype)
    targets = _PAIR_TARGETS[backward] if fused and fn_dtype == torch.bfloat16 else {}
    case = f"pre and post, {'×'.join(map(str, SHAPE))}"
    case += ", float32 fn" * (fn_dtype != dtype) + ", with backward" * backward
    return Race(NAME, case, device, backward, least, targets, "" if fused else "reference path").run(passes)
