"""Moving weights to a device, quantising or repacking them on the way."""

from collections.abc import Iterator, Mapping
from functools import partial
from typing import Any

import torch
from rich.console import Console
from rich.progress import Progress

from fusewright.llm import memory
from fusewright.llm.config import ModelConfig
from fusewright.llm.weights import EMBEDDING, HEAD, Deferred, Model, assemble
from fusewright.ops.quantized_linear.weight import format_of, quantize_onto
from fusewright.runtime.checks import Checks

GROUP_SIZE = 64


def to_be_quantized(tensors: Mapping[str, Any], format: str) -> dict[str, Any]:
    """Every matrix. The embedding and the head get int8 in any case: 4 bits there cost the most accuracy."""
    if any(isinstance(tensor, Deferred) for tensor in tensors.values()):
        Checks("load").fail("quantize", "be None for a file that is already quantised", repr(format))

    def deferred(name: str, weight: Any) -> Deferred:
        own = "int8" if name in (EMBEDDING, HEAD) else format
        make = partial(quantize_onto, weight=weight, name=own, group_size=GROUP_SIZE, label=name)
        return Deferred(tuple(weight.shape), format_of(own, GROUP_SIZE), make)

    return {name: deferred(name, tensor) if tensor.ndim == 2 else tensor for name, tensor in tensors.items()}


def with_progress(tensors: Mapping[str, Any]) -> Iterator[tuple[str, Any]]:
    """Their items, under a progress bar if there is packing to do and a terminal to show it on."""
    sizes = {name: tensor.nbytes for name, tensor in tensors.items() if isinstance(tensor, Deferred)}
    console = Console(stderr=True)
    with Progress(console=console, transient=True, disable=not (sizes and console.is_terminal)) as progress:
        bar = progress.add_task("Packing quantised weights", total=sum(sizes.values()))
        for name, tensor in tensors.items():
            yield name, tensor
            progress.advance(bar, sizes.get(name, 0))


def place(
    config: ModelConfig, tensors: Mapping[str, Any], device: torch.device, dtype: torch.dtype, *, share: bool
) -> Model:
    """Put the weights on `device`. With `share`, those already there in `dtype` are not copied."""

    def needs(t: Any) -> int:
        if isinstance(t, Deferred):
            return t.nbytes
        return 0 if share and t.device == device and t.dtype == dtype else t.numel() * dtype.itemsize

    def placed(t: Any) -> Any:
        if isinstance(t, Deferred):
            return t.make(device)
        return t.detach().to(device, dtype, copy=needs(t) > 0).contiguous()

    memory.require(sum(map(needs, tensors.values())), device, "the weights")
    with memory.explained(device, "loading the weights"):
        fields = assemble(config, {name: placed(tensor) for name, tensor in with_progress(tensors)})
    return Model(
        **fields, frequencies=torch.tensor(config.rotary.frequencies, dtype=torch.float32, device=device)
    )
