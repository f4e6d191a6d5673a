"""CUDA streams and graphs that belong to one generator alone, through the driver's API.

PyTorch hands out its 32 streams in turn, so that two models could share one. Its graph capture puts the
default random generator into capture mode, which makes dropout in any other thread raise. ROCm has only
PyTorch's.
"""

import ctypes
import functools
import weakref
from collections import defaultdict
from collections.abc import Callable

import torch

_NON_BLOCKING, _CAPTURE_RELAXED = 1, 2

_free_streams: dict[torch.device, list[torch.cuda.Stream]] = defaultdict(list)


@functools.cache
def _driver() -> ctypes.CDLL:
    return ctypes.CDLL("nvcuda.dll" if hasattr(ctypes, "windll") else "libcuda.so.1")


def _call(name: str, *args: object) -> None:
    if status := getattr(_driver(), name)(*args):
        _driver().cuGetErrorName(status, ctypes.byref(text := ctypes.c_char_p()))
        raise RuntimeError(f"{name} failed: {(text.value or b'unknown error').decode()}")


def has_context(device: torch.device) -> bool:
    """Whether this process has made its context on `device`. Asking makes none."""
    if torch.version.hip:
        return torch.cuda.is_initialized()
    handle, flags, is_active = ctypes.c_int(), ctypes.c_uint(), ctypes.c_int()
    _call("cuInit", 0)
    _call("cuDeviceGet", ctypes.byref(handle), device.index)
    _call("cuDevicePrimaryCtxGetState", handle, ctypes.byref(flags), ctypes.byref(is_active))
    return bool(is_active.value)


def acquire_stream(device: torch.device) -> torch.cuda.Stream:
    """Streams are reused and never destroyed, because PyTorch's allocator keeps memory for each."""
    if torch.version.hip:
        return torch.cuda.Stream(device)
    try:
        return _free_streams[device].pop()
    except IndexError:
        with torch.cuda.device(device):
            torch.cuda.current_stream().query()  # makes the device's context current on this thread
            _call("cuStreamCreate", ctypes.byref(handle := ctypes.c_void_p()), _NON_BLOCKING)
        return torch.cuda.ExternalStream(handle.value, device)


def release_stream(stream: torch.cuda.Stream) -> None:
    _free_streams[stream.device].append(stream)


def capture(launch_all: Callable[[], None]) -> Callable[[], None]:
    """Capture launches on the current stream, and return a function that replays them there.

    `launch_all` must not allocate. Raises `RuntimeError` if another thread synchronises the device meanwhile.
    """
    if torch.version.hip:
        return _capture_in_pytorch(launch_all)
    stream = ctypes.c_void_p(torch.cuda.current_stream().cuda_stream)
    graph, executable = ctypes.c_void_p(), ctypes.c_void_p()
    _call("cuStreamBeginCapture_v2", stream, _CAPTURE_RELAXED)
    try:
        try:
            launch_all()
        finally:
            _call("cuStreamEndCapture", stream, ctypes.byref(graph))
        _call("cuGraphInstantiateWithFlags", ctypes.byref(executable), graph, ctypes.c_ulonglong(0))
    finally:
        if graph:
            _driver().cuGraphDestroy(graph)
    replay = functools.partial(_call, "cuGraphLaunch", executable, stream)
    weakref.finalize(replay, _driver().cuGraphExecDestroy, executable).atexit = False
    return replay


def restart_capture() -> None:
    """Discard the current stream's capture, which may have failed or ended, and begin an empty one."""
    if torch.version.hip:
        return
    stream, graph = ctypes.c_void_p(torch.cuda.current_stream().cuda_stream), ctypes.c_void_p()
    if _driver().cuStreamEndCapture(stream, ctypes.byref(graph)) == 0:
        _driver().cuGraphDestroy(graph)
    _call("cuStreamBeginCapture_v2", stream, _CAPTURE_RELAXED)


def _capture_in_pytorch(launch_all: Callable[[], None]) -> Callable[[], None]:
    graph = torch.cuda.CUDAGraph()
    graph.capture_begin(capture_error_mode="relaxed")
    try:
        launch_all()
    finally:
        graph.capture_end()
    return graph.replay
