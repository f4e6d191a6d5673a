"""Calling a compiled kernel without Triton's JIT dispatch. The fallback is the public `kernel[grid](...)`."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
import triton
from torch import Tensor

from fusewright.runtime import compat
from fusewright.runtime.codegen import define
from fusewright.runtime.descriptors import DescriptorFactory

TRITON_VERSION = tuple(int(part) for part in triton.__version__.split(".")[:2])
# These versions share one launcher signature. ROCm also specialises on the size of a tensor's storage.
SUPPORTED = (3, 6) <= TRITON_VERSION <= (3, 9) and not torch.version.hip and not compat.PUBLIC_API_ONLY

MAX_CACHED_DESCRIPTORS = 128  # per argument

Argument = Tensor | tuple[Tensor | None, ...] | None
Launcher = Callable[..., None]

_SOURCE = """
def launch({tensors}):
    if ({address_bits}) & 15 or current_device() != device_index:
        return fallback({tensors})
    for names in recorders:
        names.append(name)
    run(grid_x, grid_y, grid_z, current_stream(device_index), {arguments})
"""


class CallSite(NamedTuple):
    """What stays the same from one launch to the next."""

    name: str
    grid: tuple[int, ...]
    device_index: int
    scalars: Sequence[Any]  # the kernel's arguments after its tensors
    descriptors: Mapping[int, DescriptorFactory]


def is_aligned(arguments: Sequence[Argument]) -> bool:
    flat = (t for argument in arguments for t in (argument if isinstance(argument, tuple) else (argument,)))
    return not any(t.data_ptr() % 16 for t in flat if isinstance(t, Tensor))


def bind(
    compiled: Any, site: CallSite, example: Sequence[Argument], fallback: Launcher, recorders: list[list[str]]
) -> Launcher:
    """A function that launches `compiled` on tensors like `example`, or `fallback` if Triton has changed."""
    try:
        run, handles = _entry_point(compiled)
        encoders = None
        if site.descriptors and run is not compiled.run:
            run, encoders = _bypass_descriptor_wrapper(run, list(site.descriptors.values()))
    except (AttributeError, ImportError, KeyError):
        return fallback

    handle_names = {f"handle{i}": value for i, value in enumerate(handles)}
    scalar_names = {f"scalar{i}": value for i, value in enumerate(site.scalars)}
    scope: dict[str, Any] = {
        **handle_names,
        **scalar_names,
        **dict(zip(("grid_x", "grid_y", "grid_z"), site.grid, strict=True)),
        # From Triton 3.8 a compiled kernel unloads its module when it is collected. Triton's cache does not
        # keep it alive: if two threads compile one kernel, the second replaces the first's entry.
        "compiled": compiled,
        "run": run,
        "fallback": fallback,
        "recorders": recorders,
        "name": site.name,
        "device_index": site.device_index,
        "current_device": compat.current_device,
        "current_stream": compat.current_raw_stream,
    }
    reads: list[str] = []

    def pointer(name: str, argument: Argument) -> str:
        if isinstance(argument, tuple):
            return f"({''.join(pointer(f'{name}[{k}]', t) + ', ' for k, t in enumerate(argument))})"
        if argument is None:
            return "0"
        reads.append(f"(p{len(reads)} := {name}.data_ptr())")
        return f"p{len(reads) - 1}"

    pointers = [pointer(f"t{i}", argument) for i, argument in enumerate(example)]
    for number, (i, make_descriptor) in enumerate(site.descriptors.items()):
        if encoders is None:
            scope[f"descriptor{i}"], pointers[i] = make_descriptor, f"descriptor{i}(t{i})"
        else:
            scope[f"cached{i}"], scope[f"encode{i}"] = encoders[number].cache.get, encoders[number].encode
            pointers[i] = f"*(cached{i}({pointers[i]}) or encode{i}(t{i}, {pointers[i]}))"
    source = _SOURCE.format(
        tensors=", ".join(f"t{i}" for i in range(len(example))),
        address_bits=" | ".join(reads),
        arguments=", ".join([*handle_names, *pointers, *scalar_names]),
    )
    return define(source, scope)["launch"]


def _entry_point(compiled: Any) -> tuple[Launcher, tuple[Any, ...]]:
    """The function that launches a compiled kernel, and its arguments between the stream and ours."""
    launcher, no_hooks = compiled.run, (None, None, None)
    if TRITON_VERSION == (3, 6) and not launcher.global_scratch_size and not launcher.profile_scratch_size:
        flags = (launcher.launch_cooperative_grid, launcher.launch_pdl, None, None)
        return launcher.launch, (compiled.function, *flags, compiled.packed_metadata, *no_hooks)
    return launcher, (compiled.function, compiled.packed_metadata, *no_hooks)


class _DescriptorEncoder:
    """Encodes one argument's TMA descriptors. They are cached by address, as PyTorch reuses its blocks."""

    def __init__(self, make_descriptor: DescriptorFactory, metadata: Any) -> None:
        from triton.backends.nvidia.driver import make_tensordesc_arg

        self._encode = lambda x: make_tensordesc_arg(make_descriptor(x), metadata)
        self.cache: dict[int, list[Any]] = {}

    def encode(self, x: Tensor, address: int) -> list[Any]:
        if len(self.cache) >= MAX_CACHED_DESCRIPTORS:
            self.cache.clear()
        arguments = self.cache[address] = self._encode(x)
        return arguments


def _bypass_descriptor_wrapper(
    launcher: Launcher, factories: Sequence[DescriptorFactory]
) -> tuple[Launcher, list[_DescriptorEncoder]]:
    """Triton 3.6's C launcher, without the Python wrapper that encodes every descriptor on every call."""
    closure = inspect.getclosurevars(launcher).nonlocals
    pairs = zip(factories, closure["tensordesc_meta"], strict=True)
    return closure["launcher"], [_DescriptorEncoder(*pair) for pair in pairs]
