"""A model whose weights and KV caches are tensors of a `ComputeEngine`."""

from typing import Any

import torch

from fusewright.llm.backends.webgpu.model import WebGPUModel
from fusewright.llm.backends.webgpu.runner import WebGPURunner
from fusewright.llm.loader.weights import HostWeights
from fusewright.runtime.backend import requested_backend
from fusewright.runtime.checks import Checks
from fusewright.runtime.devices import WEBGPU
from fusewright.webgpu import ComputeEngine


class WebGPUDeviceModel:
    """See `DeviceModel`."""

    device: Any = WEBGPU
    is_shared = False

    def __init__(
        self, weights: HostWeights, engine: ComputeEngine, dtype: torch.dtype, *, share: bool
    ) -> None:
        """Nothing of PyTorch's can be shared."""
        self.model = WebGPUModel(weights, engine, dtype)
        self.weights, self.dtype, self.max_context = self.model.weights, dtype, self.model.max_context

    def backend_name(self) -> str:
        require_auto("generate")
        return WEBGPU

    def new_runner(self, backend: str, max_context: int, cache_bytes: int | None) -> WebGPURunner:
        return WebGPURunner(self.model)

    def weights_version(self) -> bytes:
        return b""  # the weights are a copy

    def plan_update(self, weights: HostWeights) -> None:
        """A new model is as cheap: the shaders stay compiled, and every batch records its own plan."""


def require_auto(user: str) -> None:
    """WebGPU has no other path, and a forced backend never falls back."""
    if (chosen := requested_backend()) != "auto":
        Checks(user).fail("the backend", "be auto for a model on webgpu", chosen)
