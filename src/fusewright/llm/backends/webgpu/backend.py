"""A model whose weights and KV caches are tensors of a `ComputeEngine`."""

import contextlib
from typing import Any

import torch

from fusewright.llm.backends.kv_cache import KVCache
from fusewright.llm.backends.webgpu.model import WebGPUModel
from fusewright.llm.backends.webgpu.runner import WebGPURunner
from fusewright.llm.loader.weights import HostWeights
from fusewright.runtime.backend import requested_backend
from fusewright.runtime.checks import Checks
from fusewright.runtime.devices import WEBGPU
from fusewright.webgpu import ComputeEngine

MAX_BATCH = 16


class WebGPUBackend:
    """Both the `DeviceModel` and its one `Backend`."""

    name = WEBGPU
    device: Any = WEBGPU

    def __init__(self, weights: HostWeights, engine: ComputeEngine, dtype: torch.dtype) -> None:
        self.model = WebGPUModel(weights, engine, dtype)
        self.weights, self.dtype, self.max_context = self.model.weights, dtype, self.model.max_context
        self.max_batch = MAX_BATCH

    def backend_name(self) -> str:
        require_auto("generate")
        return self.name

    def new_backend(self, name: str) -> "WebGPUBackend":
        return self

    def new_runner(self, max_batch: int) -> WebGPURunner:
        return WebGPURunner(self.model, max_batch)

    def new_kv_cache(self) -> KVCache:
        return self.model.new_kv_cache()

    def begin_call(self) -> None:
        """The weights are a copy, so there is nothing to wait for."""

    def activate(self) -> contextlib.AbstractContextManager[Any]:
        return torch.autocast("cpu", enabled=False)


def require_auto(user: str) -> None:
    """WebGPU has no other path, and a forced backend never falls back."""
    if (chosen := requested_backend()) != "auto":
        Checks(user).fail("the backend", "be auto for a model on webgpu", chosen)
