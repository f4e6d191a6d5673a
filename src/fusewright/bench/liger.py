"""Liger Kernel as a baseline, if it is installed."""

import contextlib
import importlib
import importlib.util
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch

from fusewright.bench import timing

CHUNKINGS = (8, 32, 64, 128)  # values of its `chunk_mem_const`, which trades memory for speed
NOT_CAPTURABLE = ("cross_entropy", "linear_cross_entropy")  # these synchronise, so cannot be graph-captured


def is_installed(device: torch.device) -> bool:
    return device.type == "cuda" and importlib.util.find_spec("liger_kernel") is not None


def op_baselines(name: str, example: tuple[Any, ...]) -> dict[str, Callable[..., Any]]:
    """Liger's versions of op `name`, taking our arguments. They may overwrite inputs and gradients."""
    if not is_installed(example[0].device):
        return {}
    functional = importlib.import_module("liger_kernel.transformers.functional")
    if name == "linear_cross_entropy":
        head = functional.liger_fused_linear_cross_entropy
        best = fastest_chunking(lambda size: head(*example, chunk_mem_const=size), example[0].device)
        return {"liger": head, "liger tuned": partial(head, chunk_mem_const=best)}
    known = {
        "add_rms_norm": "fused_add_rms_norm",
        **{op: op for op in ("rms_norm", "rope", "swiglu", "cross_entropy")},
    }
    return {"liger": getattr(functional, f"liger_{known[name]}")} if name in known else {}


def fastest_chunking(call: Callable[[int], Any], device: torch.device) -> int:
    def best_time(size: int) -> float:
        return min(timing.wall_time(partial(call, size), device) for _ in range(3))

    return min(CHUNKINGS, key=best_time)


def can_patch(model_type: str, device: torch.device) -> bool:
    function = f"apply_liger_kernel_to_{model_type}"
    return is_installed(device) and hasattr(importlib.import_module("liger_kernel.transformers"), function)


@contextlib.contextmanager
def patched(model: Any) -> Iterator[None]:
    """Apply Liger's default patch. It also modifies the modeling module, which is restored on exit."""
    modeling = importlib.import_module(type(model).__module__)
    before = dict(vars(modeling))
    apply = getattr(
        importlib.import_module("liger_kernel.transformers"),
        f"apply_liger_kernel_to_{model.config.model_type}",
    )
    try:
        apply(model=model)
        yield
    finally:
        vars(modeling).update(before)
