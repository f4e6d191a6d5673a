"""The one way a kernel is launched, and the only file that touches Triton's private interface.

`kernel[grid](...)` spends about 15 µs finding its compiled code again on every call. A `Launch` fixes
everything but the tensors, goes through that public call once, and from then on calls the compiled
kernel directly. Its integers and dtypes cannot change, so of all that Triton specialises on, only the
tensors' alignment is left to look at; a misaligned one takes the public call.
"""

import contextlib
import math
from collections.abc import Callable, Iterator
from typing import Any

import torch
import triton
from torch import Tensor

INTERPRETED: bool = triton.knobs.runtime.interpret

# The direct call has one signature in these versions. Any other, and ROCm, which also specialises on
# the size of a tensor's storage, stays on the public call.
_VERSION = tuple(int(part) for part in triton.__version__.split(".")[:2])
_DIRECT = (3, 6) <= _VERSION <= (3, 8) and not INTERPRETED and not torch.version.hip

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

    Every call must give the same dtypes, and None in the same places.
    """

    def __init__(self, kernel: Any, grid: tuple[int, ...], device: torch.device, **fixed: Any) -> None:
        self.kernel = kernel
        self.grid = (*grid, 1, 1)[:3]
        self.fixed = {name: _constants(v) if hasattr(v, "_fields") else v for name, v in fixed.items()}
        if not fixed.get("launch_pdl", True):
            del self.fixed["launch_pdl"]  # only NVIDIA's back end knows the option
        self._index = device.index if device.type == "cuda" else -1
        self._trailing = tuple(self.fixed[name] for name in kernel.arg_names if name in fixed)
        self._direct: tuple[Callable[..., None], tuple[Any, ...]] | None = None

    def __call__(self, *tensors: Tensor | None) -> None:
        if 0 in self.grid:
            return
        for names in _recorders:
            names.append(self.kernel.fn.__name__)

        pointers = [0 if tensor is None else tensor.data_ptr() for tensor in tensors]
        aligned = math.gcd(16, *pointers) == 16
        if self._direct is not None and aligned and torch._C._cuda_getDevice() == self._index:
            run, handles = self._direct
            run(
                *self.grid,
                torch._C._cuda_getCurrentRawStream(self._index),
                *handles,
                *pointers,
                *self._trailing,
            )
        elif (compiled := self.through_triton(tensors)) is not None and aligned and _DIRECT:
            self._direct = _entry_point(compiled)

    def through_triton(self, tensors: tuple[Tensor | None, ...]) -> Any:
        """The public launch, which compiles if need be and returns the compiled kernel."""
        with torch.cuda.device(self._index):
            return self.kernel[self.grid](*tensors, **self.fixed)


def _entry_point(compiled: Any) -> tuple[Callable[..., None], tuple[Any, ...]]:
    """The function that launches a compiled kernel, and its arguments between the stream and ours."""
    launcher, no_hooks = compiled.run, (None, None, None)
    if _VERSION == (3, 6) and not launcher.global_scratch_size and not launcher.profile_scratch_size:
        flags = (launcher.launch_cooperative_grid, launcher.launch_pdl, None, None)
        return launcher.launch, (compiled.function, *flags, compiled.packed_metadata, *no_hooks)
    return launcher, (compiled.function, compiled.packed_metadata, *no_hooks)


def _mend_interpreter() -> None:
    """Triton 3.6 turns a loop's run-time bound into an integer in a way that NumPy 2.4 refuses."""
    from triton.runtime import interpreter

    patch_tensor = interpreter._patch_lang_tensor

    def patched(tensor: Any, scope: Any) -> None:
        patch_tensor(tensor, scope)
        scope.set_attr(tensor, "__index__", lambda self: int(self.handle.data.item()))

    interpreter._patch_lang_tensor = patched


if INTERPRETED and _VERSION == (3, 6):
    _mend_interpreter()


def _constants(settings: Any) -> Any:
    """A NamedTuple whose fields a kernel sees as compile-time constants."""
    return settings._make(map(triton.language.constexpr, settings))
