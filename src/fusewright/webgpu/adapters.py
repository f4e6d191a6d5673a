"""Listing and choosing WebGPU adapters."""

import contextlib
import functools
import importlib.util
import os
from dataclasses import dataclass, field
from typing import Any

import torch

from fusewright.runtime.backend import triton_unavailable_reason

ADAPTER_ENV_VAR = "FUSEWRIGHT_WEBGPU_ADAPTER"
_KINDS = ("DiscreteGPU", "IntegratedGPU", "Unknown", "VirtualGPU", "CPU")  # in order of preference
_SOFTWARE_NAMES = ("llvmpipe", "swiftshader", "basic render")


class NoAdapterError(RuntimeError):
    """WebGPU cannot run on this machine. The message says what is missing."""


@dataclass(frozen=True)
class Adapter:
    """A GPU, or a software implementation of one, that WebGPU can run on."""

    name: str
    driver: str
    api: str  # Vulkan, Metal or D3D12
    kind: str
    native: Any = field(repr=False, compare=True)

    @property
    def is_software(self) -> bool:
        """Whether it runs on the CPU, as lavapipe does."""
        return self.kind == "CPU" or any(name in self.name.lower() for name in _SOFTWARE_NAMES)

    def __str__(self) -> str:
        return f"{self.name}, {self.api} {self.driver}".strip() + " (software)" * self.is_software


@functools.cache
def adapters() -> tuple[Adapter, ...]:
    """List every WebGPU adapter, the best first. There are none if wgpu is not installed."""
    if importlib.util.find_spec("wgpu") is None:
        return ()
    import wgpu
    from wgpu.backends.wgpu_native.extras import set_instance_extras

    # Listing OpenGL adapters loads the system's LLVM, after which importing Triton crashes.
    with contextlib.suppress(RuntimeError):  # the program has already made its own instance
        set_instance_extras(backends=["Vulkan", "Metal", "DX12"])
    found = [
        Adapter(a.info["device"], a.info["description"], a.info["backend_type"], a.info["adapter_type"], a)
        for a in wgpu.gpu.enumerate_adapters_sync()
        if a.info["backend_type"] != "OpenGL"
    ]
    return tuple(
        sorted(found, key=lambda a: (a.is_software, _KINDS.index(a.kind) if a.kind in _KINDS else 2))
    )


def find_adapter(query: str | None = None) -> Adapter:
    """The best adapter whose description contains `query`, by default `FUSEWRIGHT_WEBGPU_ADAPTER`."""
    if importlib.util.find_spec("wgpu") is None:
        raise NoAdapterError("WebGPU needs the wgpu package: pip install 'fusewright[webgpu]'")
    if not (found := adapters()):
        raise NoAdapterError(
            "no WebGPU adapter was found. Install your GPU's driver; on Linux also the Vulkan loader"
            " (libvulkan1), and for AMD and Intel mesa-vulkan-drivers. Without a GPU, lavapipe will do."
        )
    query = query or os.environ.get(ADAPTER_ENV_VAR, "")
    if matches := [adapter for adapter in found if query.lower() in str(adapter).lower()]:
        return matches[0]
    raise NoAdapterError(f"no WebGPU adapter matches {query!r}; there are: {'; '.join(map(str, found))}")


def prefers_webgpu() -> bool:
    """Whether `auto` picks WebGPU: there is a hardware adapter, and no CUDA GPU on which Triton works."""
    if (
        torch.cuda.is_available()
        and triton_unavailable_reason(torch.device("cuda", torch.cuda.current_device())) is None
    ):
        return False
    try:
        return not find_adapter().is_software
    except Exception:  # a broken install fails in many ways, and the caller has other devices
        return False
