"""What the reference and the CUDA runner share: PyTorch tensors, a paged KV cache and a stream."""

import contextlib
import weakref
from collections.abc import Callable, Iterator, Sequence

import torch
from torch import Tensor

from fusewright.llm.backends.paged_kv import PagedKV
from fusewright.llm.engine.runner import Batch, Masks, PendingOutput, StepOutput, WorkItem
from fusewright.llm.loader import memory
from fusewright.llm.models.weights import Model
from fusewright.runtime import cuda_driver
from fusewright.runtime.backend import backend

MAX_BATCH = 256


class TorchRunner:
    """See `ModelRunner`."""

    backend: str  # the `fusewright.backend` that its ops run under
    max_prefill_tokens: int  # which bounds the memory of activations

    def __init__(self, model: Model, max_context: int, cache_bytes: int | None) -> None:
        self.model, self.max_context, self.max_batch = model, max_context, MAX_BATCH
        self.device: torch.device = model.norm.weight.device
        self.dtype: torch.dtype = model.norm.weight.dtype
        self.short_context, self.step_size = model.spec.short_context, float(model.nbytes)
        self.allocator = PagedKV(model.spec, self.dtype, self.device, max_context, cache_bytes)
        self.max_cached_pages = self.allocator.max_cached_pages()
        # For each channel of a head, in float32 whatever the weights are. LongRoPE's long ones follow.
        self.inv_freq = {
            rope: torch.tensor(
                rope.inv_freq * 2 + (rope.long_inv_freq or ()) * 2, dtype=torch.float32, device=self.device
            )
            for rope in model.spec.ropes
        }
        self.stream = None
        if self.device.type == "cuda":
            self.stream = cuda_driver.acquire_stream(self.device)
            weakref.finalize(self, cuda_driver.release_stream, self.stream)

    def submit(self, batch: Batch) -> PendingOutput:
        with memory.oom_as_memory_error(self.device, "generating"):
            if batch.prefill:
                self.prefill(batch.prefill)
            return self.decode(batch.decode, batch.build_masks) if batch.decode else StepOutput

    def prefill(self, items: Sequence[WorkItem]) -> None:
        raise NotImplementedError

    def decode(self, items: Sequence[WorkItem], build_masks: Callable[[], Masks] | None) -> PendingOutput:
        raise NotImplementedError

    def begin_call(self) -> Callable[[], None]:
        stream, num_threads = self.stream, torch.get_num_threads()
        event = None if stream is None else torch.cuda.current_stream(self.device).record_event()

        def wait_for_caller() -> None:
            if stream is not None and event is not None:
                stream.wait_event(event)
            if torch.get_num_threads() != num_threads:  # OpenMP keeps it per thread
                torch.set_num_threads(num_threads)

        return wait_for_caller

    @contextlib.contextmanager
    def activate(self) -> Iterator[None]:
        with backend(self.backend), torch.inference_mode(), contextlib.ExitStack() as stack:
            if self.stream is not None:
                torch.cuda.set_device(self.device)
                stack.enter_context(torch.cuda.stream(self.stream))
            yield

    def upload(self, host: Tensor) -> Tensor:
        """Without waiting for the steps that are queued, as a copy from pageable memory may."""
        return (host if self.stream is None else host.pin_memory()).to(self.device, non_blocking=True)
