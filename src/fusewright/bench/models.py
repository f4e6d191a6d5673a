"""The families whose layers differ from Llama's: throughput and latency beside vLLM, and 16-bit error."""

import copy
import functools
import random
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import torch

from fusewright.bench import vllm_baseline
from fusewright.bench.calls import Call, time_batches
from fusewright.bench.decode import Bench, Case
from fusewright.bench.results import Job, Result
from fusewright.bench.shapes import SHAPES, TINY

NAME = "models"
ONE, BATCH = Case("batch of 1"), Case("batch of 64", rows=64)
FIRST_TOKEN = Case("first token after 2,048", prompt=2048, new=1)
TARGETS = {
    "qwen3.5-0.8b": {ONE.label: 1250, FIRST_TOKEN.label: 20},
    "qwen3.5-4b": {ONE.label: 310, FIRST_TOKEN.label: 45},
    "gemma-4-e2b": {ONE.label: 480},
    "lfm2.5-1.2b": {ONE.label: 1080},
}
OVER_VLLM = {("qwen3.5-0.8b", BATCH.label): 1.15}
IN_VLLM = ("qwen3.5-0.8b", "qwen3.5-4b")  # vLLM 0.26 cannot load the others beside transformers 5.17
MAX_ERROR_PERCENT = 150
ERROR_PROMPTS, ERROR_TOKENS = (128, 8192), 32


def jobs(dtype: torch.dtype, device: torch.device, baselines: bool) -> list[Job]:
    """A CPU runs one tiny model, on a 64th as many requests and tokens."""
    on_gpu = device.type == "cuda"
    shapes = {name: SHAPES[name] for name in TARGETS} if on_gpu else {"tiny-qwen3.5": TINY["tiny-qwen3.5"]}

    def run(name: str) -> Iterator[Result]:  # so that one model at a time is in memory
        bench = ModelBench(Bench(name, shapes[name], dtype, device, baselines), 1 if on_gpu else 64)
        yield from bench.speed()
        yield from map(bench.error, ERROR_PROMPTS)

    return [Job(f"{NAME} {name}", functools.partial(run, name)) for name in shapes]


@dataclass
class ModelBench:
    bench: Bench
    divisor: int

    def speed(self) -> Iterator[Result]:
        bench, cases = self.bench, [self._scaled(case) for case in (ONE, BATCH, FIRST_TOKEN)]
        calls = {case.label: [self._call(case) for _ in range(4)] for case in cases}
        ours = {label: time_batches(bench.llm, each, bench.device) for label, each in calls.items()}
        vllm = vllm_baseline.measure(bench, calls) if bench.name in IN_VLLM else vllm_baseline.NO_TIMINGS
        for case in cases:
            seconds, rivals = ours[case.label], vllm.rivals(case.label)
            target: float | None = TARGETS.get(bench.name, {}).get(case.label)
            if case.new == 1:
                tokens, unit, value, note = case.prompt, "ms", 1e3 * seconds, vllm.note
                rivals = {name: 1e3 * theirs for name, theirs in rivals.items()}
            else:
                tokens, unit = case.rows * case.new, "tokens/s"
                value, note = (
                    tokens / seconds,
                    "; ".join(filter(None, [bench.launches(case.rows), vllm.note])),
                )
                rivals = {name: tokens / theirs for name, theirs in rivals.items()}
            if rivals and (factor := OVER_VLLM.get((bench.name, case.label))):
                target = factor * rivals["vLLM"]
            share = bench.min_time(case) * tokens / seconds
            yield Result(
                NAME, f"{bench.name}, {case.label}", unit, value, rivals, share, self._set(target), note
            )

    def error(self, prompt_length: int) -> Result:
        """The RMS error of the likeliest tokens' log-probabilities while decoding, against a wider dtype."""
        bench, (prompt,) = self.bench, self._call(self._scaled(Case("", prompt=prompt_length))).prompts
        done = bench.llm.generate(prompt, max_new_tokens=ERROR_TOKENS, logprobs=20)
        assert done.top_logprobs is not None
        ids = torch.tensor([prompt + done.token_ids[:-1]], device=bench.device)
        likeliest = torch.tensor([list(top) for top in done.top_logprobs])
        ours = torch.tensor([list(top.values()) for top in done.top_logprobs])

        @torch.no_grad()
        def logprobs(model: Any) -> torch.Tensor:
            logits = model(ids, logits_to_keep=ERROR_TOKENS, use_cache=False).logits[0]
            return logits.double().log_softmax(1).cpu().gather(1, likeliest)

        wide = torch.float32 if bench.dtype.itemsize == 2 else torch.float64
        theirs, exact = logprobs(bench.model), logprobs(copy.deepcopy(bench.model).to(wide))
        ours_rms, theirs_rms = ((values - exact).square().mean().sqrt().item() for values in (ours, theirs))
        case, note = f"{bench.name}, error after {len(prompt):,}", f"{ours_rms:.2g} against {theirs_rms:.2g}"
        percent, target = 100 * ours_rms / theirs_rms, self._set(MAX_ERROR_PERCENT)
        return Result(NAME, case, "% of transformers'", percent, target=target, note=note)

    def _set(self, target: float | None) -> float | None:
        """Targets are set for the real shapes in bfloat16."""
        return target if self.divisor == 1 and self.bench.dtype == torch.bfloat16 else None

    def _scaled(self, case: Case) -> Case:
        prompt, new, rows = (max(size // self.divisor, 1) for size in (case.prompt, case.new, case.rows))
        return replace(case, prompt=prompt, new=new, rows=rows)

    def _call(self, case: Case) -> Call:
        vocabulary = range(self.bench.settings["vocab_size"])
        prompts = [self._random.choices(vocabulary, k=case.prompt) for _ in range(case.rows)]
        return Call(prompts, [case.new] * case.rows)

    @functools.cached_property
    def _random(self) -> random.Random:
        return random.Random(0)
