"""The one way a kernel is launched.

`kernel[grid](...)` spends about 15 µs finding its compiled code again on every call. A `Launch` fixes
everything but the tensors, goes through that public call once, and from then on calls the compiled
kernel directly. Its integers and dtypes cannot change, so of all that Triton specialises on, only the
tensors' alignment is left to look at; a misaligned one takes the public call.
"""

import contextlib
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
import triton
from torch import Tensor

from fusewright.runtime import target
from fusewright.runtime.allocation import compiled
from fusewright.runtime.descriptors import DescriptorFactory, unwrapped
from fusewright.runtime.layout import RowView

INTERPRETED: bool = triton.knobs.runtime.interpret

# The direct call has one signature in these versions. Any other, and ROCm, which also specialises on
# the size of a tensor's storage, stays on the public call.
_VERSION = tuple(int(part) for part in triton.__version__.split(".")[:2])
_DIRECT = (3, 6) <= _VERSION <= (3, 9) and not INTERPRETED and not torch.version.hip

if INTERPRETED:
    from fusewright.runtime.interpreter import mend

    mend(_VERSION)

_DIRECT_CALL = """
def launch({tensors}):
    if ({address_bits}) & 15 or current_device() != index:
        return general({tensors})
    for names in recorders:
        names.append(name)
    run(x, y, z, current_stream(index), {arguments})
"""

Argument = Tensor | tuple[Tensor, ...] | None

_recorders: list[list[str]] = []


def obstacle(device: torch.device) -> str | None:
    """Why kernels cannot be launched on `device`, or None."""
    if device.type == "cpu":
        return None if INTERPRETED else "on a CPU it needs TRITON_INTERPRET=1, set before Python starts"
    if device.type != "cuda":
        return "it needs a CUDA GPU"
    if INTERPRETED:
        return "TRITON_INTERPRET=1 is for CPU tensors; unset it to use the GPU"
    if not torch.version.hip and torch.cuda.get_device_capability(device) < (8, 0):
        return "it needs compute capability 8.0 or later"
    triton.runtime.driver.active.get_current_target()  # builds Triton's C helper, or raises
    return None


@contextlib.contextmanager
def recorded_launches() -> Iterator[list[str]]:
    """Collect the names of the kernels launched inside the block. Graph replays do not show."""
    names: list[str] = []
    _recorders.append(names)
    try:
        yield names
    finally:
        _recorders[:] = [other for other in _recorders if other is not names]


class Launch:
    """A kernel with its grid, numbers and options fixed. Call it with the kernel's leading tensors.

    Every call must give the same dtypes, and None in the same places. An argument may also be a tuple
    of tensors. Those at the places in `described` reach the kernel as descriptors, and must be aligned.
    """

    # With `__call__` as a slot, each instance can swap in its own function and be called with no detour.
    __slots__ = ("__call__", "_described", "_index", "_trailing", "fixed", "grid", "kernel")
    __call__: Callable[..., None]

    def __init__(
        self, kernel: Any, grid: tuple[int, ...], device: torch.device,
        described: Mapping[int, DescriptorFactory] | None = None, /, **fixed: Any,
    ) -> None:  # fmt: skip
        self.kernel, self._described = kernel, dict(sorted((described or {}).items()))
        self.grid = (*grid, 1, 1)[:3]
        self.fixed = {name: _constants(v) if hasattr(v, "_fields") else v for name, v in fixed.items()}
        self.fixed["enable_fp_fusion"] = True  # the default, until Triton 3.10
        if not fixed.get("launch_pdl", True):
            del self.fixed["launch_pdl"]  # only NVIDIA's back end knows the option
        self._index = device.index if device.type == "cuda" else -1
        self._trailing = tuple(self.fixed[name] for name in kernel.arg_names if name in fixed)
        self.__call__ = self._general

    def _general(self, *tensors: Argument) -> None:
        if 0 in self.grid:
            return
        for names in _recorders:
            names.append(self.kernel.fn.__name__)
        given: list[Any] = list(tensors)
        for place, describe in self._described.items():
            given[place] = describe(given[place])
        kernel = self.through_triton(tuple(given))
        each = (t for one in tensors for t in (one if isinstance(one, tuple) else (one,)))
        if (
            kernel is not None
            and _DIRECT
            and not any(t.data_ptr() % 16 for t in each if isinstance(t, Tensor))
        ):
            self.__call__ = self._direct(kernel, tensors)

    def _direct(self, kernel: Any, tensors: tuple[Argument, ...]) -> Callable[..., None]:
        """Write out the function that hands `kernel` its arguments."""
        run, handles = _entry_point(kernel)
        describers: list[Any] = list(self._described.values())
        if encodes := bool(describers) and run is not kernel.run:
            run, describers = unwrapped(run, describers)
        values = {f"handle{i}": value for i, value in enumerate(handles)}
        trailing = {f"fixed{i}": value for i, value in enumerate(self._trailing)}
        scope: dict[str, Any] = values | trailing
        reads: list[str] = []

        def address(name: str, given: Argument) -> str:
            if isinstance(given, tuple):
                return f"({''.join(address(f'{name}[{k}]', t) + ', ' for k, t in enumerate(given))})"
            if given is None:
                return "0"
            reads.append(f"(p{len(reads)} := {name}.data_ptr())")
            return f"p{len(reads) - 1}"

        addresses = [address(f"t{i}", given) for i, given in enumerate(tensors)]
        for i, describe in zip(self._described, describers, strict=True):
            if encodes:
                scope[f"known{i}"], scope[f"encode{i}"] = describe
                addresses[i] = f"*(known{i}({addresses[i]}) or encode{i}(t{i}, {addresses[i]}))"
            else:
                scope[f"describe{i}"], addresses[i] = describe, f"describe{i}(t{i})"
        source = _DIRECT_CALL.format(
            tensors=", ".join(f"t{i}" for i in range(len(tensors))),
            address_bits=" | ".join(reads),
            arguments=", ".join([*values, *addresses, *trailing]),
        )
        scope |= {
            **dict(zip("xyz", self.grid, strict=True)),
            "run": run,
            "general": self._general,
            "recorders": _recorders,
            "name": self.kernel.fn.__name__,
            "index": self._index,
            "current_device": torch._C._cuda_getDevice,
            "current_stream": torch._C._cuda_getCurrentRawStream,
        }
        exec(compiled(source, "exec"), scope)
        return scope["launch"]

    def through_triton(self, tensors: tuple[Argument, ...]) -> Any:
        """The public launch, which compiles if need be and returns the compiled kernel."""
        with torch.cuda.device(self._index):
            return self.kernel[self.grid](*tensors, **self.fixed)


def early_launch_options(device: torch.device) -> dict[str, bool]:
    """Options for a kernel that begins with `wait_for_previous(EARLY)`, and so may follow any other.

    Its blocks start as that one's end, which saves an H100 a third of a microsecond.
    """
    return dict.fromkeys(("EARLY", "launch_pdl"), target.target_of(device).supports_pdl)


def strides_of(x: Tensor) -> tuple[Any, int]:
    """Of `x[..., width]` as rows, for a kernel that has the width compiled in. A stride equal to it is too.

    Of a run-time stride Triton knows only whether 16 divides it, so it would load rows of 1,000 one by one.
    """
    row, column = RowView(x).strides
    return triton.language.constexpr(row) if row == x.shape[-1] and row % 16 else row, column


def dispatch_tf32(x: Tensor, launcher: Callable[[bool], Launch]) -> Callable[..., None]:
    """Launches `launcher(tf32)`, where `tf32` is whether PyTorch allows single-pass TF32 at that moment.

    For a small `x` asking would cost more than TF32 could save, so that always gets full precision.
    """
    exact = launcher(False)
    if x.dtype != torch.float32 or x.numel() <= 2**17:
        return exact
    quick, setting = launcher(True), torch._C._get_fp32_precision_getter
    return lambda *tensors: (quick if setting("cuda", "matmul") == "tf32" else exact)(*tensors)


def _entry_point(kernel: Any) -> tuple[Callable[..., None], tuple[Any, ...]]:
    """The function that launches a compiled kernel, and its arguments between the stream and ours."""
    launcher, no_hooks = kernel.run, (None, None, None)
    if _VERSION == (3, 6) and not launcher.global_scratch_size and not launcher.profile_scratch_size:
        flags = (launcher.launch_cooperative_grid, launcher.launch_pdl, None, None)
        return launcher.launch, (kernel.function, *flags, kernel.packed_metadata, *no_hooks)
    return launcher, (kernel.function, kernel.packed_metadata, *no_hooks)


def _constants(settings: Any) -> Any:
    """A NamedTuple whose fields a kernel sees as compile-time constants."""
    return settings._make(map(triton.language.constexpr, settings))
