"""A wgpu device, and every call that is made to it.

wgpu's Python layer adds 4 µs to each dispatch, and can only wait for everything submitted so far. So for
the version whose C interface is known, compiling, encoding and waiting go straight to that.
"""

import functools
import threading
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import wgpu
from wgpu.backends.wgpu_native._api import GPUShaderModule, libf
from wgpu.backends.wgpu_native._ffi import ffi, lib

from fusewright.webgpu.adapters import Adapter
from fusewright.webgpu.limits import DEFAULT_LIMITS, SLOT, Limits

DIRECT = wgpu.version_info[:2] == (0, 33)
_BOUNDS_CHECKS = 1
_USAGES = {
    "storage": "STORAGE|COPY_SRC|COPY_DST",
    "numbers": "UNIFORM|COPY_DST",
    "reading": "MAP_READ|COPY_DST",
}
_LIMITS = {
    "binding_bytes": "max-storage-buffer-binding-size",
    "buffer_bytes": "max-buffer-size",
    "bindings": "max-storage-buffers-per-shader-stage",
    "workgroup_bytes": "max-compute-workgroup-storage-size",
}


@dataclass(frozen=True, eq=False)
class Pipeline:
    name: str
    native: Any
    layout: Any


class Dispatch(NamedTuple):
    pipeline: Pipeline
    bind_group: Any
    grid: tuple[int, int]
    numbers: bytes  # one slot
    work: float


@functools.cache
def open_device(adapter: Adapter, baseline: bool) -> "Device":
    """Engines share it, and so their compiled shaders."""
    return Device(adapter, baseline)


class Device:
    def __init__(self, adapter: Adapter, baseline: bool) -> None:
        offered = {field: adapter.native.limits[name] for field, name in _LIMITS.items()}
        if baseline:
            offered = {field: min(value, getattr(DEFAULT_LIMITS, field)) for field, value in offered.items()}
        features = [] if baseline else list({"subgroup", "subgroups"} & set(adapter.native.features))
        required = {_LIMITS[field]: value for field, value in offered.items()}
        self.native = adapter.native.request_device_sync(required_features=features, required_limits=required)
        # Shaders index with 32-bit signed integers.
        offered["binding_bytes"] = min(offered["binding_bytes"], offered["buffer_bytes"], 2**31 - 2**20)
        self.limits = Limits(**offered, subgroups=bool(features))
        self.pipelines: dict[Any, Pipeline] = {}
        self._layouts: dict[tuple[bool, ...], Any] = {}
        self._lock = threading.Lock()  # a poll in one thread would run another's mapping callback late

    def buffer(self, size: int, usage: str = "storage") -> Any:
        try:
            return self.native.create_buffer(size=size, usage=_USAGES[usage])
        except wgpu.GPUError as error:
            raise MemoryError(
                f"too little memory on the WebGPU device for {size / 2**20:,.0f} MiB more"
            ) from error

    def compile(self, name: str, source: str, written: tuple[bool, ...]) -> Pipeline:
        """Binding 0 is the numbers. The others are tensors, each `written` or not."""
        if written not in self._layouts:
            kinds: list[Any] = [{"type": "uniform", "has_dynamic_offset": True}]
            kinds += [{"type": "storage" if writes else "read-only-storage"} for writes in written]
            entries = [
                {"binding": i, "visibility": "COMPUTE", "buffer": kind} for i, kind in enumerate(kinds)
            ]
            self._layouts[written] = self.native.create_bind_group_layout(entries=entries)
        layout = self._layouts[written]
        native = self.native.create_compute_pipeline(
            label=name,
            layout=self.native.create_pipeline_layout(bind_group_layouts=[layout]),
            compute={
                "module": self._module(name, source),
                "entry_point": "main",
            },
        )
        return Pipeline(name, native, layout)

    def _module(self, name: str, source: str) -> Any:
        """Bounds checks stay on, as shaders rely on them. wgpu's counter in each loop would cost 7%."""
        if not DIRECT:
            return self.native.create_shader_module(label=name, code=source)
        text = ffi.new("char[]", source.encode())
        code = {"chain": {"sType": lib.WGPUSType_ShaderSourceWGSL}, "code": [text, len(text) - 1]}
        chain = ffi.new("WGPUShaderSourceWGSL *", code)
        request = ffi.new(
            "WGPUShaderModuleDescriptor *", {"nextInChain": ffi.cast("WGPUChainedStruct *", chain)}
        )
        handle = libf.wgpuDeviceCreateShaderModuleTrusted(self.native._internal, request, _BOUNDS_CHECKS)
        return GPUShaderModule(name, handle, self.native)

    def bind(self, layout: Any, numbers: Any, buffers: Sequence[Any]) -> Any:
        resources = [{"buffer": numbers, "offset": 0, "size": SLOT}, *buffers]
        entries = [{"binding": i, "resource": resource} for i, resource in enumerate(resources)]
        return self.native.create_bind_group(layout=layout, entries=entries)

    def write(self, buffer: Any, offset: int, data: Any) -> None:
        """Takes effect after what has been submitted, and before what will be."""
        try:
            self.native.queue.write_buffer(buffer, offset, data)
        except wgpu.GPUOutOfMemoryError as error:
            raise MemoryError("too little memory to send data to the WebGPU device") from error

    def submit(self, dispatches: Sequence[Dispatch], copy: tuple[Any, Any, int] | None = None) -> int:
        """One pass, whose dispatch i reads slot i of the numbers, and then a copy. Returns a ticket."""
        encoder = self.native.create_command_encoder()
        if dispatches:
            compute = encoder.begin_compute_pass()
            (_encode_directly if DIRECT else _encode)(compute, dispatches)
            compute.end()
        if copy is not None:
            encoder.copy_buffer_to_buffer(copy[0], 0, copy[1], 0, copy[2])
        commands = encoder.finish()
        if not DIRECT:
            self.native.queue.submit([commands])
            return 0
        handles = ffi.new("WGPUCommandBuffer[]", [commands._internal])
        with self._lock:
            return libf.wgpuQueueSubmitForIndex(self.native.queue._internal, 1, handles)

    def wait(self, ticket: int) -> None:
        if DIRECT:
            libf.wgpuDevicePoll(self.native._internal, True, ffi.new("WGPUSubmissionIndex *", ticket))
        else:
            self.native.queue.on_submitted_work_done_sync()

    def read(self, buffer: Any, size: int, ticket: int) -> bytearray:
        """From a `reading` buffer, which the submission with this ticket fills."""
        if not DIRECT:
            buffer.map_sync("READ")
            data = bytearray(buffer.read_mapped(0, size, copy=False))
            buffer.unmap()
            return data
        self.wait(ticket)
        status = ffi.new("int *", 0)
        request = {"mode": lib.WGPUCallbackMode_AllowProcessEvents, "callback": _mapped, "userdata1": status}
        with self._lock:
            libf.wgpuBufferMapAsync(buffer._internal, lib.WGPUMapMode_Read, 0, size, request)
            while not status[0]:
                libf.wgpuDevicePoll(self.native._internal, False, ffi.NULL)
        if status[0] != lib.WGPUMapAsyncStatus_Success:
            raise RuntimeError("the WebGPU device was lost")
        try:
            return bytearray(ffi.buffer(libf.wgpuBufferGetMappedRange(buffer._internal, 0, size), size))
        finally:
            libf.wgpuBufferUnmap(buffer._internal)


@ffi.callback("void(WGPUMapAsyncStatus, WGPUStringView, void *, void *)")
def _mapped(status: int, message: Any, result: Any, _: Any) -> None:
    ffi.cast("int *", result)[0] = status


def _encode(compute: Any, dispatches: Sequence[Dispatch]) -> None:
    for i, (pipeline, group, grid, _, _) in enumerate(dispatches):
        compute.set_pipeline(pipeline.native)
        compute.set_bind_group(0, group, [i * SLOT])
        compute.dispatch_workgroups(*grid)


def _encode_directly(compute: Any, dispatches: Sequence[Dispatch]) -> None:
    """These calls only record. wgpu validates them when the encoder is finished."""
    handle, offset = compute._internal, ffi.new("uint32_t *")
    use, bind = lib.wgpuComputePassEncoderSetPipeline, lib.wgpuComputePassEncoderSetBindGroup
    run = lib.wgpuComputePassEncoderDispatchWorkgroups
    for i, (pipeline, group, (x, y), _, _) in enumerate(dispatches):
        offset[0] = i * SLOT
        use(handle, pipeline.native._internal)
        bind(handle, 0, group._internal, 1, offset)
        run(handle, x, y, 1)
