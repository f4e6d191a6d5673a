"""Speculative decoding on a real model and real tasks, beside plain decoding and vLLM.

Random weights would not do: they loop, which flatters lookup.
"""

import functools
import tomllib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from importlib import resources
from itertools import islice, product
from typing import Any, NamedTuple

import torch

from fusewright.bench import timing, vllm_baseline
from fusewright.bench.calls import Call, check_same_answer
from fusewright.bench.results import Job, Result
from fusewright.llm import LLM, Completion, load

NAME = "speculation"
MODEL, DRAFT = "HuggingFaceTB/SmolLM2-1.7B-Instruct", "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPTS: dict[str, list[str]] = tomllib.loads(
    (resources.files("fusewright.bench") / "prompts.toml").read_text("utf-8")
)
NEW_TOKENS, CPU_NEW_TOKENS = 256, 16  # at most

DRAFTED, BATCH = "new code", "chat, batch of 64"
OPENINGS = ("", "Hello! ", "A quick question. ", "I need some help. ", "Good evening. ", "One more thing. ")

# No one setting is vLLM's best for every task, so each case takes the best of these. Matches of a single
# token give it the most tokens a step on every task.
NGRAM_SETTINGS = [
    {"method": method, "num_speculative_tokens": drafts, "prompt_lookup_min": 1, "prompt_lookup_max": 8}
    for method, drafts in [("ngram", 15), ("ngram_gpu", 15), ("ngram_gpu", 3)]
]


def jobs(
    dtype: torch.dtype, device: torch.device, baselines: bool, model: str | None, draft: str | None
) -> list[Job]:
    """The default draft goes with the default model only. A CPU runs the small model, on a little text."""
    if model is None:
        model, draft = (MODEL, draft or DRAFT) if device.type == "cuda" else (DRAFT, draft)
    bench = SpeculationBench(model, dtype, device, baselines)
    runs = [(case, case, {"speculate": "auto"}) for case in (*PROMPTS, BATCH)]
    if draft is not None:
        runs.append((f"{DRAFTED}, with a draft model", DRAFTED, {"draft": draft}))
        runs.append(
            (f"{DRAFTED}, with a draft model and lookup", DRAFTED, {"draft": draft, "speculate": "auto"})
        )
    return [Job(label, functools.partial(bench.run, label, case, **options)) for label, case, options in runs]


class Answers(NamedTuple):
    completions: list[Completion]
    seconds: float

    @property
    def tokens(self) -> int:
        return sum(len(completion.token_ids) for completion in self.completions)

    @property
    def rate(self) -> float:
        return self.tokens / self.seconds


@dataclass
class SpeculationBench:
    source: str
    dtype: torch.dtype
    device: torch.device
    baselines: bool
    _plain_answers: dict[str, Answers] = field(default_factory=dict)

    def run(self, label: str, case: str, **options: Any) -> Iterator[Result]:
        calls = self.cases[case]
        if case not in self._plain_answers:
            self._plain_answers[case] = answer(self._plain, calls, self.device)
        plain, ours = self._plain_answers[case], answer(self._load(**options), calls, self.device)
        prompts = [prompt for call in calls for prompt in call.prompts]
        equal = sum(
            check_same_answer(label, self._plain, prompt, expected.token_ids, got.token_ids)
            for prompt, expected, got in zip(prompts, plain.completions, ours.completions, strict=True)
        )
        steps = sum(completion.steps for completion in ours.completions)
        rivals, vllm_note = self._vllm_rates(case)
        notes = [
            f"{ours.rate / plain.rate:.2f}× plain",
            f"{ours.tokens / steps:.2f} tokens a step",
            f"{equal} of {len(prompts)} answers identical",
            vllm_note,
        ]
        name, note = self.source.rstrip("/").rpartition("/")[2], "; ".join(filter(None, notes))
        yield Result(
            NAME, f"{name}, {label}", "tokens/s", ours.rate, {"plain": plain.rate, **rivals}, note=note
        )

    @functools.cached_property
    def cases(self) -> dict[str, list[Call]]:
        """A call for each prompt of a kind, and one for the batch."""
        on_gpu = self.device.type == "cuda"
        count, rows = (None, 64) if on_gpu else (1, 2)
        batch = [opening + text for opening, text in islice(product(OPENINGS, PROMPTS["chat"]), rows)]
        texts = {kind: [[text] for text in each[:count]] for kind, each in PROMPTS.items()} | {BATCH: [batch]}
        new = NEW_TOKENS if on_gpu else CPU_NEW_TOKENS
        return {case: [self._call(call, new) for call in calls] for case, calls in texts.items()}

    def _call(self, texts: Sequence[str], new_tokens: int) -> Call:
        frontend = self._plain._frontend
        options = frontend.options({})
        prompts = [frontend.encode([{"role": "user", "content": text}], options) for text in texts]
        return Call(prompts, [new_tokens] * len(texts), end_tokens=sorted(options.sampling.stop_token_ids))

    def _vllm_rates(self, case: str) -> tuple[dict[str, float], str]:
        """Plain, and with the n-gram settings that are best for this case, which the note names."""
        (_, plain), *speculative = self._vllm
        rates, notes = ({"vLLM": plain.rates[case]}, [f"vLLM {plain.version}"]) if plain else ({}, [])
        if measured := [(run.rates[case], settings) for settings, run in speculative if run]:
            rates["vLLM n-gram"], best = max(measured, key=lambda pair: pair[0])
            notes.append("{method} with {num_speculative_tokens} drafts".format_map(best))
        return rates, ", ".join(notes)

    @functools.cached_property
    def _vllm(self) -> list[tuple[Any, vllm_baseline.Rates | None]]:
        measure = functools.partial(vllm_baseline.measure_answers, self.source, self.dtype, self.cases)
        is_wanted = self.baselines and self.device.type == "cuda"
        return [(settings, measure(settings) if is_wanted else None) for settings in (None, *NGRAM_SETTINGS)]

    @functools.cached_property
    def _plain(self) -> LLM:
        return self._load()

    def _load(self, **options: Any) -> LLM:
        return load(self.source, device=self.device, dtype=self.dtype, **options)


def answer(llm: LLM, calls: Sequence[Call], device: torch.device) -> Answers:
    """After a warm-up with the same calls, which meets every size of step. No KV cache is kept from it."""
    _generate(llm, calls)
    return _timed(llm, calls, device)


def _timed(llm: LLM, calls: Sequence[Call], device: torch.device) -> Answers:
    completions: list[Completion] = []
    return Answers(completions, timing.wall_time(lambda: completions.extend(_generate(llm, calls)), device))


def _generate(llm: LLM, calls: Sequence[Call]) -> list[Completion]:
    greedy: Any = {"temperature": 0, "repetition_penalty": 1}
    batches = (
        llm.generate_batch(call.prompts, max_new_tokens=call.new_tokens[0], **greedy) for call in calls
    )
    return [completion for batch in batches for completion in batch]
