"""Timing whole greedy calls, the same ones for us and for vLLM. The first of a case is a warm-up."""

import statistics
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from fusewright.bench import timing
from fusewright.bench.results import Mismatch
from fusewright.llm import LLM, Completion
from fusewright.llm.engine.reuse import common_length

TIE = 1.0  # logits that lie closer than this may change places with the order of 16-bit sums


class Call(NamedTuple):
    """One greedy call on a batch of prompts."""

    prompts: list[list[int]]
    new_tokens: list[int]  # for each prompt
    logprobs: int | None = None
    end_tokens: Sequence[int] = ()  # with any, `new_tokens` are upper limits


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
