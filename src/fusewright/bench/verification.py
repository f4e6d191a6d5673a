"""What a speculative step costs, in plain steps. That does not depend on the weights, so they are random."""

import statistics
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import pairwise
from typing import Any, NamedTuple

import torch

from fusewright.bench.calls import check_same_answer
from fusewright.bench.mtp_head import add_mtp_head
from fusewright.bench.results import Job, Mismatch, Result
from fusewright.bench.shapes import SHAPES, TINY, random_model
from fusewright.llm import LLM, load
from fusewright.llm.engine.request import Request
from fusewright.llm.engine.runner import Batch, PendingOutput
from fusewright.llm.engine.speculation import Drafter, DraftJob

NAME = "verification"
PROMPT_TOKENS, NEW_TOKENS, CPU_NEW_TOKENS = 128, 256, 32
HEAD_START_BYTES = 2**30  # the GPU reads them while the host launches what is timed


class Case(NamedTuple):
    model: str
    drafts: int = 7
    quantize: str | None = None
    speculate: str = "lookup"

    @property
    def label(self) -> str:
        mtp = self.speculate == "mtp"
        step = f"{self.drafts} MTP drafts and their check" if mtp else f"verifying {self.drafts + 1} tokens"
        return ", ".join(filter(None, [self.model, self.quantize, step]))


CASES = (
    Case("qwen2.5-1.5b"),
    Case("qwen2.5-1.5b", drafts=15),
    Case("qwen3.5-4b"),
    Case("llama-3.1-8b", quantize="int4"),
    Case("qwen3.5-4b", drafts=3, speculate="mtp"),
)
CPU_CASES = (Case("tiny-qwen3.5"), Case("tiny-qwen3.5", drafts=3, speculate="mtp"))


def jobs(dtype: torch.dtype, device: torch.device, baselines: bool) -> list[Job]:
    cases = CASES if device.type == "cuda" else CPU_CASES
    return [Job(case.label, partial(_compare, case, dtype, device)) for case in cases]


def _compare(case: Case, dtype: torch.dtype, device: torch.device) -> Iterator[Result]:
    model = random_model((SHAPES | TINY)[case.model], dtype, device)
    if case.speculate == "mtp":
        add_mtp_head(model)
    load_model = partial(load, model, device=device, dtype=dtype, quantize=case.quantize)
    plain = StepTimer(load_model(), 0)
    speculative = StepTimer(load_model(speculate=case.speculate), case.drafts, case.speculate == "mtp")
    del model, load_model
    check_same_answer(case.label, plain.llm, plain.prompt, plain.generate(), speculative.generate())
    meters = {"loop": StepTimer.loop_time} | (
        {"device": StepTimer.device_time} if device.type == "cuda" else {}
    )
    for kind, meter in meters.items():
        ours, base = meter(speculative), meter(plain)
        note = f"{1e6 * ours:,.0f} against {1e6 * base:,.0f} µs"
        yield Result(NAME, f"{case.label}, {kind}", "% of a plain step", 100 * ours / base, note=note)


@dataclass(eq=False)
class FixedDrafter:
    """It claims that its drafts are free and certain, so every step gets `count` of them."""

    count: int
    propose: Callable[[Sequence[DraftJob]], list[list[int]]]
    inner: Drafter | None
    cost: float = 0.0

    def new_state(self) -> Any:
        return self.inner and self.inner.new_state()

    def acceptance(self, state: Any, request: Request) -> Iterable[float]:
        return [1.0] * self.count

    def warmup(self, max_batch: int) -> None:
        """The first call is not timed."""


@dataclass
class _Step:
    tokens: int = 0
    submitted: float = 0.0  # by the host's clock
    spans: list[tuple[torch.cuda.Event, torch.cuda.Event]] = field(default_factory=list)


class StepTimer:
    """Times the steps of a greedy call as the scheduler makes them. Only those with all `drafts` count."""

    def __init__(self, llm: LLM, drafts: int, keeps_drafter: bool = False) -> None:
        """The drafts are token 0, and so are rejected, unless the model's own drafter is kept."""
        self.llm, self._tokens, self._steps = llm, drafts + 1, [_Step()]
        self.prompt = [token % llm.config.vocabulary for token in range(PROMPT_TOKENS)]
        self._head_start: torch.Tensor | None = None
        loop: Any = llm._frontend.engine().loop
        loop.runner.submit = partial(self._submit, loop.runner.submit)
        if keeps_drafter:
            (inner,) = loop.speculator.drafters
            loop.speculator.drafters = [FixedDrafter(drafts, partial(self._on_device, inner.propose), inner)]
        elif drafts:
            loop.speculator.drafters = [
                FixedDrafter(drafts, lambda jobs: [[0] * j.count for j in jobs], None)
            ]

    def generate(self) -> list[int]:
        self._steps = [_Step()]
        new = CPU_NEW_TOKENS if torch.device(self.llm.device).type == "cpu" else NEW_TOKENS
        return self.llm.generate(self.prompt, max_new_tokens=new).token_ids

    def loop_time(self) -> float:
        """From one step to the next, with the host's share."""
        self.generate()
        pairs = [pair for pair in pairwise(self._steps) if pair[0].tokens == pair[1].tokens == self._tokens]
        return self._median([later.submitted - earlier.submitted for earlier, later in pairs])

    def device_time(self) -> float:
        """Of a step's work on the GPU, between events."""
        self._head_start = torch.zeros(HEAD_START_BYTES // 4, device=self.llm.device)
        self.generate()
        torch.cuda.synchronize(self.llm.device)
        self._head_start, steps = None, [step for step in self._steps if step.tokens == self._tokens]
        return self._median(
            [sum(start.elapsed_time(end) for start, end in step.spans) / 1e3 for step in steps]
        )

    def _median(self, seconds: Sequence[float]) -> float:
        if not seconds:
            raise Mismatch(f"no step had {self._tokens} tokens")
        return statistics.median(seconds)

    def _submit(self, submit: Callable[[Batch], PendingOutput], batch: Batch) -> PendingOutput:
        step = self._steps[-1]
        step.tokens, step.submitted = sum(item.count for item in batch.decode), time.perf_counter()
        pending = self._on_device(submit, batch)
        self._steps.append(_Step())
        return pending

    def _on_device(self, work: Callable[[Any], Any], argument: Any) -> Any:
        if self._head_start is None:
            return work(argument)
        start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
        self._head_start.sum()
        start.record()
        result = work(argument)
        end.record()
        self._steps[-1].spans.append((start, end))
        return result
