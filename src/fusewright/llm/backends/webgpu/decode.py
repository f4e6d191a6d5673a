"""The decode step of one batch, as a recorded plan."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from fusewright.llm.backends.rows import RowInputs, RowState
from fusewright.llm.backends.webgpu.logprobs import SampledLogprobs
from fusewright.llm.backends.webgpu.model import WebGPUModel
from fusewright.llm.backends.webgpu.sampler import Adjustments, GrammarMasks, Sampler
from fusewright.llm.backends.webgpu.steps import DecodeSteps
from fusewright.llm.engine.pages import Page
from fusewright.llm.engine.request import Request
from fusewright.llm.engine.runner import Masks, PendingOutput, StepOutput
from fusewright.llm.models.forward import forward
from fusewright.webgpu import Tensor


@dataclass
class DecodeState(RowState):
    adjustments: Adjustments | None = None
    ring: list[Page] = field(default_factory=list)  # the recurrent states that its plan names


class DecodePlan:
    """It names the buffers of its requests' KV caches and recurrent states, and keeps them alive."""

    def __init__(self, model: WebGPUModel, requests: Sequence[Request]) -> None:
        self.engine, params = model.engine, [request.params for request in requests]
        states: list[DecodeState] = [request.runner_state for request in requests]
        adjustments = {row: state.adjustments for row, state in enumerate(states) if state.adjustments}
        masked = any(request.grammar is not None for request in requests)
        sampler = Sampler(self.engine, params, adjustments)
        self._masks = GrammarMasks(self.engine, len(requests), model.spec.vocab_size) if masked else None
        self.tokens, self._positions = sampler.tokens, sampler.positions
        self._logprobs = None
        if any(p.logprobs is not None for p in params):
            self._logprobs = SampledLogprobs(self.engine, params, model.spec.vocab_size)
        steps = DecodeSteps(model, self.tokens, self._positions, requests)
        with self.engine.record() as self._forward:
            self.logits = steps.projections.norm_logits(forward(model.weights, steps))
            if self._logprobs is not None:
                self._logprobs.save(self.logits)
        with self.engine.record() as self._sample:
            sampler(self.logits, None if self._masks is None else self._masks.tensor)
            if self._logprobs is not None:
                self._logprobs.compute(self.tokens)

    def __len__(self) -> int:
        return len(self._forward) + len(self._sample)

    def feed(self, positions: Sequence[int], inputs: RowInputs, sampled: Tensor) -> None:
        """Set the next run's inputs. `sampled` has the previous step's tokens, and may be `self.tokens`."""
        carried = {
            row: self.engine.gather(sampled, (1,), (1,), source)
            for row, source in enumerate(inputs.sources)
            if source >= 0
        }
        self.engine.write(self._positions, positions)
        self.engine.write(self.tokens, inputs.tokens)
        for row, token in carried.items():
            self.engine.copy(token, self.tokens, row)

    def run(self, build_masks: Callable[[], Masks] | None) -> PendingOutput:
        """Unless it is fed, each row continues from the token that it sampled in the last run."""
        self._forward()
        if build_masks is not None:
            assert self._masks is not None
            self.engine.queue.submit()  # so that the device works while the masks are built
            self._masks.write(build_masks())
        self._sample()
        tokens = self.tokens.numpy_later()
        logprobs = dict if self._logprobs is None else self._logprobs.read_later()
        return functools.cache(lambda: StepOutput(tokens().tolist(), logprobs()))
