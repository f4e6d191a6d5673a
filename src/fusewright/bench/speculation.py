"""Speculative decoding on a real model and real tasks, beside plain decoding and vLLM.

Random weights would not do: they loop, which flatters lookup.
"""

import functools
import tomllib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from importlib import resources
from itertools import islice, product
from typing import Any, NamedTuple

import torch

from fusewright.bench import processes, timing, vllm_baseline
from fusewright.bench.calls import Call, Rival, check_same_answer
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

# vLLM starts once for each setting, so they are in two parts. `None` is plain decoding. Matches of a single
# token give it the most tokens a step on every task.
_NGRAM = {"prompt_lookup_min": 1, "prompt_lookup_max": 8}
VLLM_SETTINGS: dict[str, list[dict[str, Any] | None]] = {
    "ngram": [None, {"method": "ngram", "num_speculative_tokens": 15, **_NGRAM}],
    "ngram_gpu": [{"method": "ngram_gpu", "num_speculative_tokens": n, **_NGRAM} for n in (15, 3)],
}

VllmRuns = Sequence[tuple[Mapping[str, Any] | None, Rival]]  # each with its setting


def jobs(
    dtype: torch.dtype, device: torch.device, baselines: bool, model: str | None, draft: str | None
) -> list[Job]:
    """The default draft goes with the default model only. A CPU runs the small model, on a little text."""
    if model is None:
        model, draft = (MODEL, draft or DRAFT) if device.type == "cuda" else (DRAFT, draft)
    bench, with_vllm = (
        SpeculationBench(model, dtype, device),
        baselines and vllm_baseline.is_installed(device),
    )
    lookup = [(case, case, {"speculate": "auto"}) for case in (*PROMPTS, BATCH)]
    parts = {"ngram": lookup.copy()}
    if draft is not None:
        parts["ngram"] += [
            (f"{DRAFTED}, with a draft model", DRAFTED, {"draft": draft}),
            (f"{DRAFTED}, with a draft model and lookup", DRAFTED, {"draft": draft, "speculate": "auto"}),
        ]
    if with_vllm:
        parts["ngram_gpu"] = [(f"{case}, beside ngram_gpu", case, options) for _, case, options in lookup]
    planned = []
    for part, runs in parts.items():
        vllm = functools.cache(functools.partial(bench.time_vllm, part)) if with_vllm else None
        planned += [Job(run[0], functools.partial(bench.run, *run), vllm, part) for run in runs]
    return planned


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
    _plain_answers: dict[str, Answers] = field(default_factory=dict)

    def time_vllm(self, part: str) -> VllmRuns:
        cases = processes.call(_cases, self.source, self.dtype, self.device)  # it takes a loaded model
        return [
            (s, vllm_baseline.time_answers(self.source, self.dtype, cases, s)) for s in VLLM_SETTINGS[part]
        ]

    def run(self, label: str, case: str, options: Mapping[str, Any], vllm: VllmRuns = ()) -> Iterator[Result]:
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
        rivals, vllm_note = _vllm_rates(vllm, case)
        notes = [
            f"{ours.rate / plain.rate:.2f}× plain",
            f"{ours.tokens / steps:.2f} tokens a step",
            f"{equal} of {len(prompts)} answers identical",
            vllm_note,
        ]
        name, note = self.source.rstrip("/").rpartition("/")[2], "; ".join(filter(None, notes))
        versions = {key: version for _, run in vllm for key, version in run.versions.items()}
        rivals = {"plain": plain.rate, **rivals}
        yield Result(NAME, f"{name}, {label}", "tokens/s", ours.rate, rivals, note=note, versions=versions)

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

    @functools.cached_property
    def _plain(self) -> LLM:
        return self._load()

    def _load(self, **options: Any) -> LLM:
        return load(self.source, device=self.device, dtype=self.dtype, **options)


def _cases(source: str, dtype: torch.dtype, device: torch.device) -> dict[str, list[Call]]:
    return SpeculationBench(source, dtype, device).cases


def _vllm_rates(runs: VllmRuns, case: str) -> tuple[dict[str, float], str]:
    """Plain, and with the n-gram setting that is best for this case, which the note names."""
    rates, note = {}, ""
    measured = [(1 / run.seconds[case], setting) for setting, run in runs if case in run.seconds]
    for rate, setting in sorted(measured, key=lambda pair: pair[0]):
        rates["vLLM n-gram" if setting else "vLLM"] = rate
        note = "vLLM's {method} with {num_speculative_tokens} drafts".format_map(setting) if setting else note
    return dict(sorted(rates.items())), note


def answer(llm: LLM, calls: Sequence[Call], device: torch.device) -> Answers:
    """After a warm-up with the same calls, which meets every size of step. No KV cache is kept from it."""
    _generate(llm, calls)
    completions: list[Completion] = []
    return Answers(completions, timing.wall_time(lambda: completions.extend(_generate(llm, calls)), device))


def _generate(llm: LLM, calls: Sequence[Call]) -> list[Completion]:
    greedy: Any = {"temperature": 0, "repetition_penalty": 1}
    batches = (
        llm.generate_batch(call.prompts, max_new_tokens=call.new_tokens[0], **greedy) for call in calls
    )
    return [completion for batch in batches for completion in batch]
