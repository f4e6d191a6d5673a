"""Runs batches in plain PyTorch. It keeps no state, because each step ends before the next is submitted."""

import random
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from fusewright.llm.backends import kv_cache, torch_backend
from fusewright.llm.backends.reference.steps import TorchProjections, TorchSteps
from fusewright.llm.backends.torch_backend import TorchBackend
from fusewright.llm.engine.runner import Batch, PendingTokens, WorkItem
from fusewright.llm.models.forward import forward
from fusewright.ops.sample import reference as sampling


class ReferenceBackend(TorchBackend):
    name = "reference"

    def new_runner(self, max_batch: int) -> "ReferenceRunner":
        return ReferenceRunner(self, max_batch)


class ReferenceRunner:
    """See `ModelRunner`."""

    queue_depth = 1
    num_launches: int | None = None

    def __init__(self, backend: TorchBackend, max_batch: int) -> None:
        self.backend, self.max_batch = backend, max_batch
        self.max_prefill_tokens = torch_backend.MAX_PREFILL_TOKENS
        self._logits = torch.empty(0)

    def submit(self, batch: Batch) -> PendingTokens:
        tokens: list[int] = []
        if batch.prefill:
            forward(self.backend.model, self._steps(batch.prefill), kv_only=True)
        if batch.decode:
            steps = self._steps(batch.decode)
            self._logits = steps.projections.norm_logits(forward(self.backend.model, steps))
            tokens = [_sample(logits, item) for item, logits in zip(batch.decode, self._logits, strict=True)]
        return lambda: tokens

    def prefill_logits(self, item: WorkItem) -> Iterator[Tensor]:
        return self._steps([item]).logits_on_host()

    def decode_logits(self) -> Tensor:
        return self._logits[0].cpu()

    def reset(self) -> None:
        pass

    def _steps(self, items: Sequence[WorkItem]) -> TorchSteps:
        kv_cache.reserve(items, self.backend.new_kv_cache)
        return TorchSteps(self.backend, items, TorchProjections(self.backend.model))


def _sample(logits: Tensor, item: WorkItem) -> int:
    params = item.request.params
    if (penalty := params.repetition_penalty) != 1:
        seen = torch.tensor(item.request.tokens, device=logits.device)
        logits[seen] = torch.where(logits[seen] < 0, logits[seen] * penalty, logits[seen] / penalty)
    seed = None
    if params.temperature > 0:
        draw = random.Random(f"{params.seed} {item.start}").randrange(sampling.NUM_SEEDS)
        seed = torch.tensor(draw, device=logits.device)
    return int(sampling.sample(logits, seed, params.temperature, params.top_k, params.top_p, params.min_p))
