"""The kernel launcher. Triton's private interfaces are used in this package and nowhere else.

`kernel[grid](...)` spends about 15 µs of every call on finding the compiled kernel. A `Launch` fixes
everything but the tensors, goes through that public call once, and from then on calls the compiled kernel
directly. Of all that Triton specialises on, only pointer alignment can then still change, and a misaligned
call takes the public path.
"""

import contextlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextvars import ContextVar
from typing import Any, NamedTuple

import torch
import triton
from torch import Tensor

from fusewright.runtime import compat, target
from fusewright.runtime.descriptors import DescriptorFactory
from fusewright.runtime.launch import direct
from fusewright.runtime.launch.direct import Argument
from fusewright.runtime.layout import RowView

INTERPRETED: bool = triton.knobs.runtime.interpret

if INTERPRETED:
    from fusewright.runtime.launch.interpreter import patch_interpreter

    patch_interpreter(direct.TRITON_VERSION, speed_up=not compat.PUBLIC_API_ONLY)

_recorders: list[list[str]] = []
_deferred: ContextVar[list["DeferredLaunch"] | None] = ContextVar("fusewright_deferred", default=None)


def unavailable_reason(device: torch.device) -> str | None:
    """Why kernels cannot be launched on `device`, or None if they can."""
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
    """A kernel with its grid, scalars and options bound. Call it with the kernel's leading tensors.

    Every call must pass the same dtypes, and None in the same places. An argument may be a tuple of
    tensors. Those whose positions are keys of `descriptors` reach the kernel as TMA descriptors, and must
    be 16-byte aligned.
    """

    # `__call__` is a slot, so that an instance can swap in its generated function with no indirection.
    __slots__ = ("__call__", "_descriptors", "_device_index", "_try_direct", "fixed", "grid", "kernel")
    __call__: Callable[..., None]

    def __init__(
        self, kernel: Any, grid: tuple[int, ...], device: torch.device,
        descriptors: Mapping[int, DescriptorFactory] | None = None, /, **fixed: Any,
    ) -> None:  # fmt: skip
        self.kernel, self._descriptors = kernel, dict(sorted((descriptors or {}).items()))
        self.grid = (*grid, 1, 1)[:3]
        self.fixed = {name: _as_constexprs(value) for name, value in fixed.items()}
        self.fixed["enable_fp_fusion"] = True  # the default, until Triton 3.10
        if not fixed.get("launch_pdl", True):
            del self.fixed["launch_pdl"]  # only NVIDIA's back end knows the option
        self._device_index = device.index if device.type == "cuda" else -1
        self._try_direct = direct.SUPPORTED and not INTERPRETED
        self.__call__ = self._launch_public

    def _launch_public(self, *tensors: Argument) -> None:
        if 0 in self.grid:
            return
        if (deferred := _deferred.get()) is not None:
            deferred.append(DeferredLaunch(self, tensors))
            return
        name = self.kernel.fn.__name__
        for names in _recorders:
            names.append(name)
        compiled = self.through_triton(self._with_descriptors(tensors))
        if self._try_direct and compiled is not None and direct.is_aligned(tensors):
            self._try_direct = False
            scalars = [self.fixed[arg] for arg in self.kernel.arg_names if arg in self.fixed]
            site = direct.CallSite(name, self.grid, self._device_index, scalars, self._descriptors)
            self.__call__ = direct.bind(compiled, site, tensors, self._launch_public, _recorders)

    def through_triton(self, tensors: tuple[Argument, ...]) -> Any:
        """Triton's public launch, which compiles if need be. Returns the compiled kernel."""
        try:
            with torch.cuda.device(self._device_index):
                return self.kernel[self.grid](*tensors, **self.fixed)
        except triton.OutOfResources as error:
            need = f"{self.kernel.fn.__name__} needs {error.required} of {error.name}"
            raise target.TileTooLargeError(f"{need}, and this GPU has {error.limit}") from None

    def compile(self, tensors: tuple[Argument, ...]) -> None:
        """Compile the kernel for these tensors, without launching it.

        Triton 3.6 also builds a C launcher for each. This one only fills the disk cache, and the first launch
        loads it from there: all launchers share one module name, so threads that load at once may swap them.
        """
        with torch.cuda.device(self._device_index):
            compiled = self.kernel.run(
                *self._with_descriptors(tensors), grid=self.grid, warmup=True, **self.fixed
            )
            if build_launcher := getattr(triton.runtime.driver.active, "launcher_cls", None):
                build_launcher(compiled.src, compiled.metadata)

    def _with_descriptors(self, tensors: tuple[Argument, ...]) -> tuple[Any, ...]:
        arguments: list[Any] = list(tensors)
        for position, make_descriptor in self._descriptors.items():
            arguments[position] = make_descriptor(arguments[position])
        return tuple(arguments)


class DeferredLaunch(NamedTuple):
    launch: Launch
    tensors: tuple[Argument, ...]


@contextlib.contextmanager
def deferred_launches() -> Iterator[list[DeferredLaunch]]:
    """Collect this thread's launches in place of running them. One that has run before may still run."""
    deferred: list[DeferredLaunch] = []
    token = _deferred.set(deferred)
    try:
        yield deferred
    finally:
        _deferred.reset(token)


def compile_in_parallel(launches: Iterable[DeferredLaunch]) -> None:
    """Triton's compiler releases the GIL. A variant that this misses is compiled at its first launch."""
    distinct = {_variant(*each): each for each in launches if each.launch._device_index >= 0}
    for each in distinct.values():  # a kernel's key in the disk cache depends on which were hashed before it
        hash(each.launch.kernel)
    with ThreadPoolExecutor() as pool:
        list(pool.map(lambda pair: Launch.compile(*pair), distinct.values()))


def _variant(launch: Launch, tensors: tuple[Argument, ...]) -> tuple[object, ...]:
    """Equal for launches of one compiled kernel, such as a layer's and the next's."""

    def dtypes(argument: Any) -> object:
        return (
            tuple(map(dtypes, argument)) if isinstance(argument, tuple) else getattr(argument, "dtype", None)
        )

    unspecialized = getattr(launch.kernel, "do_not_specialize", ())
    fixed = {name: value for name, value in launch.fixed.items() if name not in unspecialized}
    return launch.kernel.fn, repr(fixed), dtypes(tensors)


def early_launch_options(device: torch.device) -> dict[str, bool]:
    """PDL options for a kernel that begins with `pdl_wait(EARLY)`, and so may follow any other.

    Its programs are scheduled as the previous kernel drains, which saves an H100 a third of a microsecond.
    """
    return dict.fromkeys(("EARLY", "launch_pdl"), target.target_of(device).supports_pdl)


def strides_of(x: Tensor) -> tuple[Any, int]:
    """Row and column strides of `x[..., width]`, for a kernel whose width is a constexpr.

    Of a run-time stride Triton knows only whether 16 divides it, so it would not vectorise rows of 1,000.
    Such a row stride becomes a constexpr too, if it equals the width.
    """
    row, column = RowView(x).strides
    return triton.language.constexpr(row) if row == x.shape[-1] and row % 16 else row, column


def dispatch_tf32(x: Tensor, launcher: Callable[[bool], Callable[..., None]]) -> Callable[..., None]:
    """Launches `launcher(tf32)`, where `tf32` is whether PyTorch allows TF32 at the time of the call.

    A small `x` always gets full precision: reading the setting would cost more than TF32 could save.
    """
    ieee = launcher(False)
    if x.dtype != torch.float32 or x.numel() <= 2**17:
        return ieee
    tf32, settings = launcher(True), torch.backends.cuda.matmul
    return lambda *tensors: (tf32 if settings.fp32_precision == "tf32" else ieee)(*tensors)


def _as_constexprs(value: Any) -> Any:
    """A kernel sees the fields of a NamedTuple as compile-time constants."""
    if hasattr(value, "_fields"):
        return value._make(map(triton.language.constexpr, value))
    return tuple(map(_as_constexprs, value)) if isinstance(value, tuple) else value
