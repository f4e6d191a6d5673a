"""Runs batches in plain PyTorch. It keeps no state, because each step ends before the next is submitted."""

from collections.abc import Callable, Sequence

from fusewright.llm.backends.reference import mtp, sampler
from fusewright.llm.backends.reference.cpu_gemm import StackedMatrix
from fusewright.llm.backends.reference.steps import TorchProjections, TorchSteps
from fusewright.llm.backends.reference.verify import VerifySteps
from fusewright.llm.backends.torch_runner import TorchRunner
from fusewright.llm.engine.request import INVALID_TOKEN, Logprobs
from fusewright.llm.engine.runner import Masks, PendingOutput, StepOutput, WorkItem
from fusewright.llm.models.forward import forward
from fusewright.ops.quantized_linear import QuantizedWeight


class ReferenceRunner(TorchRunner):
    backend = "reference"
    max_prefill_tokens = 2048
    queue_depth = 1
    max_verified = 64

    def prefill(self, items: Sequence[WorkItem]) -> None:
        TorchSteps(self, items, TorchProjections(self.model)).prefill()

    def decode(self, items: Sequence[WorkItem], build_masks: Callable[[], Masks] | None) -> PendingOutput:
        steps = VerifySteps(self, items)
        logits = steps.projections.norm_logits(hidden := forward(self.model, steps))
        masks = {} if build_masks is None else build_masks()
        tokens, logprobs = [INVALID_TOKEN] * len(logits), dict[int, Logprobs]()
        for item, first_row in zip(items, steps.first_rows, strict=True):
            request = item.request
            for offset, draft in enumerate((*request.drafts, None)):
                row, position = first_row + offset, item.start + offset
                if request.probe is not None:
                    request.probe.out[position] = logits[row]
                tokens[row] = sampler.sample(logits[row], request, position, masks.get(row))
                if request.params.logprobs is not None:
                    logprobs[row] = sampler.logprobs(logits[row], tokens[row], request.params.logprobs)
                if tokens[row] != draft:
                    break
            steps.roll_back(item, first_row, offset + 1)
        if self.model.mtp is not None:
            mtp.record_step(self, items, hidden, tokens)
        return lambda: StepOutput(tokens, logprobs)

    def draft_mtp(self, items: Sequence[WorkItem]) -> list[list[int]]:
        return mtp.draft(self, items)

    def step_cost(self, rows: int, drafts: int) -> float:
        """Relative to one token. The lines are fitted to SmolLM2-135M on an AMD EPYC."""
        if (num_tokens := rows + drafts) == 1:
            return 1.0
        if self.model.spec.moe_layers:  # tokens seldom share experts; measured with 8 of 128
            return 0.4 + 0.6 * num_tokens
        if isinstance(weight := self.model.layers[0].mixer.out.weight, QuantizedWeight):
            return 1.2 + 0.02 * num_tokens  # dequantising dominates
        if isinstance(weight, StackedMatrix) and weight.is_float16:
            return 0.95 + 0.1 * num_tokens
        return 0.5 + 0.5 * num_tokens if self.dtype.itemsize == 2 else 1.5 + 0.09 * num_tokens

    def warmup(self, max_batch: int, *, verify: bool = False) -> None:
        """There is nothing to compile."""

    def num_launches(self, rows: int) -> None:
        return None
