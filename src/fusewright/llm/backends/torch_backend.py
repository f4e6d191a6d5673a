"""What the reference and the CUDA back end share: PyTorch tensors, on a stream of our own."""

import contextlib
from collections.abc import Iterator

import torch
from torch import Tensor

from fusewright.llm.backends.kv_cache import KVCache
from fusewright.llm.loader import memory
from fusewright.llm.models.spec import AttentionSpec
from fusewright.llm.models.weights import Model
from fusewright.runtime.backend import backend

MAX_BATCH = 16
MAX_PREFILL_TOKENS = 2048  # which bounds the memory of activations
LOGITS_CHUNK = 128  # rows of logits that exist on the device at once


class TorchBackend:
    name: str  # also the `fusewright.backend` that its ops run under

    def __init__(self, model: Model) -> None:
        self.model, self.max_batch = model, MAX_BATCH
        self.device: torch.device = model.norm.weight.device
        self.dtype: torch.dtype = model.norm.weight.dtype
        # For each channel of a head, in float32 whatever the weights are.
        self.inv_freq = {
            rope: torch.tensor(rope.inv_freq * 2, dtype=torch.float32, device=self.device)
            for rope in model.spec.ropes
        }
        self._stream = torch.cuda.Stream(self.device) if self.device.type == "cuda" else None

    def new_kv_cache(self) -> KVCache:
        return KVCache(self.model.spec, self._resize)

    def begin_call(self) -> None:
        if self._stream is not None:
            self._stream.wait_stream(torch.cuda.current_stream(self.device))

    @contextlib.contextmanager
    def activate(self) -> Iterator[None]:
        with (
            backend(self.name),
            torch.inference_mode(),
            torch.autocast(self.device.type, enabled=False),
            contextlib.nullcontext() if self._stream is None else torch.cuda.stream(self._stream),
            memory.oom_as_memory_error(self.device, "generating"),
        ):
            yield

    def _resize(self, spec: AttentionSpec, old: Tensor | None, capacity: int) -> Tensor:
        """`[2, num_kv_heads, capacity, head_dim]`: keys, then values."""
        new = torch.empty(2, spec.num_kv_heads, capacity, spec.head_dim, dtype=self.dtype, device=self.device)
        if old is not None:
            kept = min(old.shape[2], capacity)
            new[:, :, :kept] = old[:, :, :kept]
        return new
