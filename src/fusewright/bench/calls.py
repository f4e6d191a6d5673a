"""Timing whole greedy calls, the same ones for us and for a rival. The first of a case is a warm-up."""

import random
import statistics
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import torch

from fusewright.bench import timing
from fusewright.bench.results import Mismatch, Result
from fusewright.llm import LLM, Completion
from fusewright.llm.engine.reuse import common_length

CALLS = 4  # of a case
TIE = 1.0  # logits that lie closer than this may change places with the order of 16-bit sums


@dataclass(frozen=True)
class Case:
    label: str
    prompt: int = 128
    new: int = 256  # 1 makes it a test of prefill
    rows: int = 1
    decode_only: bool = False  # leaves out the time to the first token
    options: Mapping[str, Any] = field(default_factory=dict)
    baselines: tuple[str, ...] = ("eager", "compiled")  # of transformers

    def scaled(self, divisor: int) -> "Case":
        """With fewer tokens, for a CPU."""
        return replace(self, prompt=max(self.prompt // divisor, 1), new=max(self.new // divisor, 1))

    def draw(self, generator: random.Random, vocab_size: int) -> "Call":
        """Fresh prompts, so that none is found in a prefix cache."""
        prompts = [generator.choices(range(vocab_size), k=self.prompt) for _ in range(self.rows)]
        return Call(prompts, [self.new] * self.rows)


class Call(NamedTuple):
    """One greedy call on a batch of prompts."""

    prompts: list[list[int]]
    new_tokens: list[int]  # for each prompt
    logprobs: int | None = None
    end_tokens: Sequence[int] = ()  # with any, `new_tokens` are upper limits


@dataclass(frozen=True)
class Rival:
    """What another engine made of the same cases. The default is one that did not run."""

    name: str = ""
    version: str = ""
    seconds: Mapping[str, float] = field(default_factory=dict)  # by case: of its median call
    answers: Mapping[str, list[list[int]]] = field(default_factory=dict)  # by case: to its last call

    @property
    def versions(self) -> dict[str, str]:
        return {self.name.lower(): self.version} if self.name else {}


NO_RIVAL = Rival()


def call_result(name: str, case: str, call: Call, seconds: float, rival: Rival, key: str) -> Result:
    """Throughput, or the latency of a lone first token. `key` is the case's label among the rival's."""
    is_latency = call.new_tokens == [1]

    def value(seconds: float) -> float:
        return 1e3 * seconds if is_latency else sum(call.new_tokens) / seconds

    rivals = {rival.name: value(rival.seconds[key])} if key in rival.seconds else {}
    return Result(
        name, case, "ms" if is_latency else "tokens/s", value(seconds), rivals, versions=rival.versions
    )


def time_batches(llm: LLM, calls: Sequence[Call], device: torch.device) -> float:
    """The median seconds of `generate_batch`."""

    def run(call: Call) -> list[Completion]:
        per_prompt: Any = [{"max_new_tokens": count} for count in call.new_tokens]
        return llm.generate_batch(call.prompts, per_prompt=per_prompt, logprobs=call.logprobs)

    return time_calls(run, calls, device)


def time_calls(run: Callable[[Call], list[Completion]], calls: Sequence[Call], device: torch.device) -> float:
    def seconds(call: Call) -> float:
        completions: list[Completion] = []
        elapsed = timing.wall_time(lambda: completions.extend(run(call)), device)
        if [len(completion.token_ids) for completion in completions] != call.new_tokens:
            raise Mismatch("a request got another number of tokens")
        return elapsed

    return median([seconds(call) for call in calls])


def check_same_answer(label: str, plain: LLM, prompt: list[int], expected: list[int], got: list[int]) -> bool:
    """Whether a speculative greedy answer is `plain`'s. They may part only between two tokens that tie."""
    if got == expected:
        return True
    common = common_length(expected, got)
    if common == min(len(expected), len(got)):
        raise Mismatch(f"{label} is wrong: it gave {len(got)} tokens, not {len(expected)}")
    ids = prompt + expected[:common]
    logits = plain.logits(ids, prefill=len(ids))[-1]
    if not (gap := logits[expected[common]] - logits[got[common]]) < TIE:
        raise Mismatch(f"{label} is wrong: the logit of new token {common} is {gap:.1f} short of the best")
    return False


def median(seconds: Sequence[float]) -> float:
    """Without the warm-up."""
    return statistics.median(seconds[1:])
