"""A model on a device, and the choice of the back end that runs it."""

import hashlib
import math
import os
from collections.abc import Callable
from typing import Any, Protocol

import torch
from torch import Tensor

from fusewright.llm.backends.reference.prepack import Prepacker
from fusewright.llm.backends.reference.runner import ReferenceRunner
from fusewright.llm.engine.runner import ModelRunner
from fusewright.llm.loader import memory
from fusewright.llm.loader.checkpoint import LazyQuantized, LazyStack, write_to
from fusewright.llm.loader.lora import LazyMerged
from fusewright.llm.loader.weights import HostWeights, loaded_bytes
from fusewright.llm.models.weights import Model
from fusewright.runtime.backend import uses_kernels
from fusewright.runtime.compat import tensor_version

FINGERPRINT_ELEMENTS = 64  # of each shared tensor


class DeviceModel(Protocol):
    weights: Model
    device: Any  # a `torch.device`, or "webgpu"
    dtype: torch.dtype
    max_context: int  # that the device can hold
    is_shared: bool  # whether any weight is also a model's in memory

    def backend_name(self) -> str:
        """By the calling thread's `fusewright.backend`. Raises if that cannot run here."""

    def new_runner(self, backend: str, max_context: int, cache_bytes: int | None) -> ModelRunner: ...

    def weights_version(self) -> bytes:
        """Changes when weights that are shared with a model in memory are trained, and with an update."""

    def plan_update(self, weights: HostWeights) -> Callable[[], None] | None:
        """A function that overwrites the weights with these, or None if that takes a new model.

        Whatever can fail is done here. The function must run while no step does.
        """


class Placer(Protocol):
    def __call__(self, weights: HostWeights, *, share: bool) -> DeviceModel: ...


class TorchDeviceModel:
    """Weights in PyTorch tensors, for the CUDA and the reference back end."""

    def __init__(
        self, weights: HostWeights, device: torch.device, dtype: torch.dtype, *, share: bool,
        may_narrow: bool = False,
    ) -> None:  # fmt: skip
        """With `share`, tensors that are already on `device` in `dtype` are not copied.

        On a CPU, matrices that are not shared are prepacked. See `Prepacker` for `may_narrow`.
        """

        wide = {id(t): torch.promote_types(dtype, torch.float32) for t in weights.needs_float32()}
        shared = {
            id(t): view.detach()
            for t in weights.tensors.values()
            if share and (view := _shareable(t, device, wide.get(id(t), dtype))) is not None
        }

        def move(t: Any) -> Any:
            if id(t) in shared:
                return shared[id(t)]
            if isinstance(t, LazyQuantized):
                return t.pack(device)
            if isinstance(t, LazyStack):
                return t.stack(device, dtype)
            if isinstance(t, LazyMerged):
                return t.merge(device, dtype)
            return t.detach().to(device, wide.get(id(t), dtype), copy=True).contiguous()

        def load_as_stored(placed: dict[str, Any] | None = None) -> Model:
            size = sum(loaded_bytes(t, dtype) for t in weights.tensors.values() if id(t) not in shared)
            memory.require(size, device, "the weights", weights.smaller_sizes(dtype))
            return weights.to_model(move, placed)

        self._shared = [t if t.is_contiguous() else t[len(t) // 2] for t in shared.values()]
        self._shared_names = {name for name, t in weights.tensors.items() if id(t) in shared}
        self._placed: dict[str, Any] = {}  # stays empty if the matrices are prepacked
        self.is_shared, self._num_updates = bool(shared), 0
        prepacker = Prepacker(weights, dtype, may_narrow=may_narrow)
        with memory.oom_as_memory_error(device, "loading the weights"):
            if device.type != "cpu" or any(t.ndim == 2 for t in self._shared) or prepacker.keeps_packed():
                self.weights = self._reference_weights = load_as_stored(self._placed)
            else:
                self.weights = self._reference_weights = prepacker.load(move)
                if os.environ.get("TRITON_INTERPRET"):  # the kernels may run too, and need their own layout
                    self.weights = load_as_stored()
        self._samples = [t.view(-1)[t.numel() // 2 :][:FINGERPRINT_ELEMENTS] for t in self._shared]
        self.device, self.dtype, self.max_context = device, dtype, weights.spec.max_positions

    def backend_name(self) -> str:
        return "triton" if uses_kernels("generate", self.device, self.dtype) else "reference"

    def new_runner(self, backend: str, max_context: int, cache_bytes: int | None) -> ModelRunner:
        if backend == "reference":
            return ReferenceRunner(self._reference_weights, max_context, cache_bytes)
        from fusewright.llm.backends.cuda.runner import CudaRunner  # imports Triton

        return CudaRunner(self.weights, max_context, cache_bytes)

    def weights_version(self) -> bytes:
        """Version counters miss writes through `.data` and by fused optimizers, hence the samples."""
        counters = f"{self._num_updates} {sum(map(tensor_version, self._shared))}".encode()
        if not self._shared:
            return counters
        samples = torch.cat(self._samples).view(torch.uint8).cpu().numpy().tobytes()
        return hashlib.sha256(samples + counters).digest()

    def plan_update(self, weights: HostWeights) -> Callable[[], None] | None:
        """A shared tensor is its owner's to write, so it has to be the very one that is wanted."""
        placed, new = self._placed, weights.tensors
        if placed.keys() != new.keys() or not all(_is_view(placed[n], new[n]) for n in self._shared_names):
            return None
        pairs = [(placed[name], t) for name, t in new.items() if name not in self._shared_names]
        with memory.oom_as_memory_error(self.device, "quantising the weights"):
            pairs = [
                (old.data, t.pack(self.device).data) if isinstance(t, LazyQuantized) else (old, t)
                for old, t in pairs
            ]
        # The largest merge goes first, so that a lack of scratch memory shows before anything is written.
        pairs.sort(key=lambda pair: (isinstance(pair[1], Tensor), -math.prod(pair[1].shape[-2:])))

        def update() -> None:
            with memory.oom_as_memory_error(self.device, "updating the weights"):
                for old, t in pairs:
                    write_to(old, t)
            self._num_updates += 1

        return update


def _is_view(placed: Tensor, weight: Any) -> bool:
    view = _shareable(weight, placed.device, placed.dtype)
    return view is not None and (view.data_ptr(), view.stride()) == (placed.data_ptr(), placed.stride())


def _shareable(weight: Any, device: torch.device, dtype: torch.dtype) -> Tensor | None:
    """The tensor, if it can be used as it lies. Whole rows may lie between one expert and the next."""
    tensor = weight.parts if isinstance(weight, LazyStack) else weight
    if not isinstance(tensor, Tensor) or (tensor.device, tensor.dtype) != (device, dtype):
        return None
    if isinstance(weight, LazyStack):
        return tensor if tensor[0].is_contiguous() and tensor.stride(0) % tensor.shape[2] == 0 else None
    return tensor if tensor.is_contiguous() else None
