"""The families whose layers differ from Llama's: throughput and latency beside vLLM, and 16-bit error."""

import copy
import functools
import random
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import torch

from fusewright.bench import vllm_baseline
from fusewright.bench.calls import CALLS, NO_RIVAL, Call, Case, Rival, call_result, time_batches
from fusewright.bench.decode import Bench
from fusewright.bench.results import Job, Result
from fusewright.bench.shapes import SHAPES, TINY

NAME = "models"
ONE, BATCH = Case("batch of 1"), Case("batch of 64", rows=64)
FIRST_TOKEN = Case("first token after 2,048", prompt=2048, new=1)
CASES = (ONE, BATCH, FIRST_TOKEN)
MODELS = ("qwen3.5-0.8b", "qwen3.5-4b", "gemma-4-e2b", "lfm2.5-1.2b")
IN_VLLM = ("qwen3.5-0.8b", "qwen3.5-4b")  # vLLM 0.26 cannot load the others beside transformers 5.17
ERROR_PROMPTS, ERROR_TOKENS = (128, 8192), 32


def jobs(dtype: torch.dtype, device: torch.device, baselines: bool) -> list[Job]:
    """A CPU runs one tiny model, on a 64th as many requests and tokens."""
    on_gpu = device.type == "cuda"
    shapes = {name: SHAPES[name] for name in MODELS} if on_gpu else {"tiny-qwen3.5": TINY["tiny-qwen3.5"]}
    benches = [ModelBench(Bench(*s, dtype, device, baselines), 1 if on_gpu else 64) for s in shapes.items()]
    return [bench.job() for bench in benches]


@dataclass
class ModelBench:
    bench: Bench
    divisor: int

    def job(self) -> Job:
        name = self.bench.name
        vllm = vllm_baseline.timer(self.bench, lambda: self.calls) if name in IN_VLLM else None
        return Job(f"{NAME} {name}", self.run, vllm, name)

    def run(self, vllm: Rival = NO_RIVAL) -> Iterator[Result]:
        bench = self.bench
        for case in map(self._scaled, CASES):
            calls = self.calls[case.label]
            seconds = time_batches(bench.llm, calls, bench.device)
            result = call_result(NAME, f"{bench.name}, {case.label}", calls[0], seconds, vllm, case.label)
            tokens, note = (
                (case.prompt, "") if case.new == 1 else (case.rows * case.new, bench.launches(case.rows))
            )
            yield replace(result, share=bench.min_time(case) * tokens / seconds, note=note)
        yield from map(self.error, ERROR_PROMPTS)

    @functools.cached_property
    def calls(self) -> dict[str, list[Call]]:
        return {case.label: [self._call(case) for _ in range(CALLS)] for case in CASES}

    def error(self, prompt_length: int) -> Result:
        """The RMS error of the likeliest tokens' log-probabilities while decoding, against a wider dtype."""
        bench, (prompt,) = self.bench, self._call(Case("", prompt=prompt_length)).prompts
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
        return Result(NAME, case, "% of transformers'", 100 * ours_rms / theirs_rms, note=note)

    def _scaled(self, case: Case) -> Case:
        return replace(case.scaled(self.divisor), rows=max(case.rows // self.divisor, 1))

    def _call(self, case: Case) -> Call:
        return self._scaled(case).draw(self._random, self.bench.settings["vocab_size"])

    @functools.cached_property
    def _random(self) -> random.Random:
        return random.Random(0)
