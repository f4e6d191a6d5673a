"""Runs batches in plain PyTorch. It keeps no state, because each step ends before the next is submitted."""

from collections.abc import Callable, Sequence

from fusewright.llm.backends.reference import sampler
from fusewright.llm.backends.reference.steps import TorchProjections, TorchSteps
from fusewright.llm.backends.torch_runner import TorchRunner
from fusewright.llm.engine.request import Logprobs
from fusewright.llm.engine.runner import Masks, PendingOutput, StepOutput, WorkItem
from fusewright.llm.models.forward import forward


class ReferenceRunner(TorchRunner):
    backend = "reference"
    max_prefill_tokens = 2048
    queue_depth = 1

    def prefill(self, items: Sequence[WorkItem]) -> None:
        TorchSteps(self, items, TorchProjections(self.model)).prefill()

    def decode(self, items: Sequence[WorkItem], build_masks: Callable[[], Masks] | None) -> PendingOutput:
        steps = TorchSteps(self, items, TorchProjections(self.model))
        tokens, logprobs = list[int](), dict[int, Logprobs]()
        rows = steps.projections.norm_logits(forward(self.model, steps))
        masks = {} if build_masks is None else build_masks()
        for index, ((request, position, _), logits) in enumerate(zip(items, rows, strict=True)):
            if request.probe is not None:
                request.probe.out[position] = logits
            tokens.append(sampler.sample(logits, request, position, masks.get(index)))
            if request.params.logprobs is not None:
                logprobs[index] = sampler.logprobs(logits, tokens[-1], request.params.logprobs)
        return lambda: StepOutput(tokens, logprobs)

    def warmup(self, max_batch: int) -> None:
        """There is nothing to compile."""

    def num_launches(self, rows: int) -> None:
        return None
