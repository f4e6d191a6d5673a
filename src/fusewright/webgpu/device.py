"""The wgpu device. Every call to it is made here.

wgpu's Python layer adds 4 µs to each dispatch, and can only wait for everything submitted so far. So for
the wgpu version whose C API is known, compiling, binding, encoding and waiting call the C API directly.
"""

import functools
import threading
from collections.abc import Sequence
from typing import Any

import wgpu
from wgpu.backends.wgpu_native._api import GPUBindGroup, GPUShaderModule, libf
from wgpu.backends.wgpu_native._ffi import ffi, lib

from fusewright.webgpu.adapters import Adapter
from fusewright.webgpu.dispatch import Dispatch, Pipeline
from fusewright.webgpu.limits import DEFAULT_LIMITS, UNIFORM_SLOT_BYTES, Limits

USE_C_API = wgpu.version_info[:2] == (0, 33)
_BOUNDS_CHECKS = 1
_USAGES = {
    "storage": "STORAGE|COPY_SRC|COPY_DST",
    "uniform": "UNIFORM|COPY_DST",
    "readback": "MAP_READ|COPY_DST",
}
_LIMITS = {
    "binding_bytes": "max-storage-buffer-binding-size",
    "buffer_bytes": "max-buffer-size",
    "bindings": "max-storage-buffers-per-shader-stage",
    "workgroup_bytes": "max-compute-workgroup-storage-size",
}


@functools.cache
def open_device(adapter: Adapter, baseline: bool) -> "Device":
    """Cached, so that engines share the device and its compiled pipelines."""
    return Device(adapter, baseline)


class Device:
    def __init__(self, adapter: Adapter, baseline: bool) -> None:
        supported = {field: adapter.native.limits[name] for field, name in _LIMITS.items()}
        if baseline:
            supported = {
                field: min(value, getattr(DEFAULT_LIMITS, field)) for field, value in supported.items()
            }
        features = [] if baseline else list({"subgroup", "subgroups"} & set(adapter.native.features))
        required = {_LIMITS[field]: value for field, value in supported.items()}
        self.native = adapter.native.request_device_sync(required_features=features, required_limits=required)
        # Shaders index with 32-bit signed integers.
        supported["binding_bytes"] = min(supported["binding_bytes"], supported["buffer_bytes"], 2**31 - 2**20)
        self.limits = Limits(**supported, subgroups=bool(features))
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

    def compile(self, name: str, source: str, writable: tuple[bool, ...]) -> Pipeline:
        """Binding 0 is the uniform buffer. The others are storage buffers, each `writable` or not."""
        if writable not in self._layouts:
            kinds: list[Any] = [{"type": "uniform", "has_dynamic_offset": True}]
            kinds += [{"type": "storage" if is_output else "read-only-storage"} for is_output in writable]
            entries = [
                {"binding": i, "visibility": "COMPUTE", "buffer": kind} for i, kind in enumerate(kinds)
            ]
            self._layouts[writable] = self.native.create_bind_group_layout(entries=entries)
        layout = self._layouts[writable]
        native = self.native.create_compute_pipeline(
            label=name,
            layout=self.native.create_pipeline_layout(bind_group_layouts=[layout]),
            compute={"module": self._shader_module(name, source), "entry_point": "main"},
        )
        return Pipeline(name, native, layout)

    def _shader_module(self, name: str, source: str) -> Any:
        """Keeps bounds checks, which the shaders rely on, but not wgpu's loop bounding, which costs 7%."""
        if not USE_C_API:
            return self.native.create_shader_module(label=name, code=source)
        text = ffi.new("char[]", source.encode())
        code = {"chain": {"sType": lib.WGPUSType_ShaderSourceWGSL}, "code": [text, len(text) - 1]}
        chain = ffi.new("WGPUShaderSourceWGSL *", code)
        descriptor = ffi.new(
            "WGPUShaderModuleDescriptor *", {"nextInChain": ffi.cast("WGPUChainedStruct *", chain)}
        )
        handle = libf.wgpuDeviceCreateShaderModuleTrusted(self.native._internal, descriptor, _BOUNDS_CHECKS)
        return GPUShaderModule(name, handle, self.native)

    def bind(self, layout: Any, uniforms: Any, buffers: Sequence[Any]) -> Any:
        """Every call of the generator records a plan, which binds once for each dispatch."""
        if not USE_C_API:
            resources = [{"buffer": uniforms, "offset": 0, "size": UNIFORM_SLOT_BYTES}, *buffers]
            listed = [{"binding": i, "resource": resource} for i, resource in enumerate(resources)]
            return self.native.create_bind_group(layout=layout, entries=listed)
        entries = ffi.new("WGPUBindGroupEntry[]", 1 + len(buffers))
        for i, (entry, buffer) in enumerate(zip(entries, (uniforms, *buffers), strict=True)):
            entry.binding, entry.buffer = i, buffer._internal
            entry.size = buffer.size if i else UNIFORM_SLOT_BYTES
        descriptor = ffi.new("WGPUBindGroupDescriptor *")
        descriptor.layout, descriptor.entries, descriptor.entryCount = layout._internal, entries, len(entries)
        return GPUBindGroup(
            "", libf.wgpuDeviceCreateBindGroup(self.native._internal, descriptor), self.native
        )

    def write(self, buffer: Any, offset: int, data: Any) -> None:
        """Ordered after earlier submissions, and before later ones."""
        try:
            self.native.queue.write_buffer(buffer, offset, data)
        except wgpu.GPUOutOfMemoryError as error:
            raise MemoryError("too little memory to send data to the WebGPU device") from error

    def submit(self, dispatches: Sequence[Dispatch], copy: tuple[Any, Any, int] | None = None) -> int:
        """Submit one compute pass and then `copy`, which is `(src, dst, size)`. Returns the submission index.

        Dispatch i reads slot i of the uniform buffer.
        """
        encoder = self.native.create_command_encoder()
        if dispatches:
            compute_pass = encoder.begin_compute_pass()
            (_encode_with_c_api if USE_C_API else _encode)(compute_pass, dispatches)
            compute_pass.end()
        if copy is not None:
            src, dst, size = copy
            encoder.copy_buffer_to_buffer(src, 0, dst, 0, size)
        commands = encoder.finish()
        if not USE_C_API:
            self.native.queue.submit([commands])
            return 0
        handles = ffi.new("WGPUCommandBuffer[]", [commands._internal])
        with self._lock:
            return libf.wgpuQueueSubmitForIndex(self.native.queue._internal, 1, handles)

    def wait(self, submission: int) -> None:
        if USE_C_API:
            libf.wgpuDevicePoll(self.native._internal, True, ffi.new("WGPUSubmissionIndex *", submission))
        else:
            self.native.queue.on_submitted_work_done_sync()

    def read(self, buffer: Any, size: int, submission: int) -> bytearray:
        """Wait for the submission that fills a readback buffer, and return its contents."""
        if not USE_C_API:
            buffer.map_sync("READ")
            data = bytearray(buffer.read_mapped(0, size, copy=False))
            buffer.unmap()
            return data
        self.wait(submission)
        status = ffi.new("int *", 0)
        callback = {
            "mode": lib.WGPUCallbackMode_AllowProcessEvents,
            "callback": _on_mapped,
            "userdata1": status,
        }
        with self._lock:
            libf.wgpuBufferMapAsync(buffer._internal, lib.WGPUMapMode_Read, 0, size, callback)
            while not status[0]:
                libf.wgpuDevicePoll(self.native._internal, False, ffi.NULL)
        if status[0] != lib.WGPUMapAsyncStatus_Success:
            raise RuntimeError("the WebGPU device was lost")
        try:
            return bytearray(ffi.buffer(libf.wgpuBufferGetMappedRange(buffer._internal, 0, size), size))
        finally:
            libf.wgpuBufferUnmap(buffer._internal)


@ffi.callback("void(WGPUMapAsyncStatus, WGPUStringView, void *, void *)")
def _on_mapped(status: int, message: Any, result: Any, _userdata2: Any) -> None:
    ffi.cast("int *", result)[0] = status


def _encode(compute_pass: Any, dispatches: Sequence[Dispatch]) -> None:
    for i, dispatch in enumerate(dispatches):
        compute_pass.set_pipeline(dispatch.pipeline.native)
        compute_pass.set_bind_group(0, dispatch.bind_group, [i * UNIFORM_SLOT_BYTES])
        compute_pass.dispatch_workgroups(*dispatch.grid)


def _encode_with_c_api(compute_pass: Any, dispatches: Sequence[Dispatch]) -> None:
    """These calls only record. wgpu validates them when the encoder is finished."""
    handle, offset = compute_pass._internal, ffi.new("uint32_t *")
    set_pipeline = lib.wgpuComputePassEncoderSetPipeline
    set_bind_group = lib.wgpuComputePassEncoderSetBindGroup
    dispatch_workgroups = lib.wgpuComputePassEncoderDispatchWorkgroups
    for i, (pipeline, bind_group, (grid_x, grid_y), _uniforms, _work) in enumerate(dispatches):
        offset[0] = i * UNIFORM_SLOT_BYTES
        set_pipeline(handle, pipeline.native._internal)
        set_bind_group(handle, 0, bind_group._internal, 1, offset)
        dispatch_workgroups(handle, grid_x, grid_y, 1)
