"""Throughput and latency with many requests, beside vLLM."""

import functools
import random
import threading
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from itertools import islice, pairwise
from typing import Any

import tokenizers
import torch
import transformers

from fusewright.bench import vllm_baseline
from fusewright.bench.calls import CALLS, NO_RIVAL, Call, Rival, call_result, median, time_batches, time_calls
from fusewright.bench.decode import Bench
from fusewright.bench.quantized import SMALL
from fusewright.bench.results import Job, Result
from fusewright.bench.shapes import SHAPES
from fusewright.llm import LLM, load

NAME, MODEL = "batching", "qwen2.5-1.5b"

MIXED, CACHED = "512 requests of mixed lengths", "first token, 4,096 cached tokens + 64 new"
LOGPROBS = "batch of 64, logprobs=5"


def jobs(dtype: torch.dtype, device: torch.device, baselines: bool) -> list[Job]:
    """A CPU runs a tiny model, on a 64th as many requests and tokens."""
    on_gpu = device.type == "cuda"
    model = Bench(MODEL, SHAPES[MODEL] if on_gpu else SMALL, dtype, device, baselines)
    bench = BatchingBench(model, 1 if on_gpu else 64)
    vllm = vllm_baseline.timer(model, lambda: bench.cases)
    return [
        Job("whole calls", bench.offline, vllm),
        Job("64 threads", bench.threads),
        Job("longest gap", bench.longest_gap),
        Job("quantised batches", bench.quantized),
    ]


@dataclass
class BatchingBench:
    model: Bench
    divisor: int

    @functools.cached_property
    def cases(self) -> dict[str, list[Call]]:
        """The first call of each is a warm-up. No two share a prefix, but for those that are meant to."""
        draw = random.Random(0)
        lengths = [(draw.randint(32, 4096), draw.randint(16, 512)) for _ in range(self._scaled(512))]
        prefix = self._prompt(4096)
        return {
            **{f"batch of {rows}": [self._batch(rows) for _ in range(CALLS)] for rows in (1, 8, 64, 256)},
            LOGPROBS: [self._batch(64)._replace(logprobs=5) for _ in range(CALLS)],
            MIXED: [
                Call([self._prompt(p) for p, _ in lengths], [self._scaled(n) for _, n in lengths])
                for _ in range(2)
            ],
            CACHED: [Call([prefix + self._prompt(64)], [1]) for _ in range(10)],
        }

    def offline(self, vllm: Rival = NO_RIVAL) -> Iterator[Result]:
        for label, calls in self.cases.items():
            llm = self._load(prefix_caching=True) if label == CACHED else self.model.llm
            yield self._result(label, calls, time_batches(llm, calls, self.model.device), vllm)

    def threads(self) -> Iterator[Result]:
        llm, calls = self._load(continuous_batching=True), self.cases["batch of 64"]
        llm.warmup(len(calls[0].prompts))
        with ThreadPoolExecutor(len(calls[0].prompts)) as pool:

            def run(call: Call) -> list[Any]:
                return list(
                    pool.map(lambda p, n: llm.generate(p, max_new_tokens=n), call.prompts, call.new_tokens)
                )

            seconds = time_calls(run, calls, self.model.device)
        yield self._result("64 threads, continuous batching", calls, seconds)

    def longest_gap(self) -> Iterator[Result]:
        """Between two tokens of a stream, as its reader sees them, during another thread's prefill."""
        tokenizer, gaps = _word_tokenizer(self.model.settings["vocab_size"]), []
        llm = self._load(continuous_batching=True, tokenizer=tokenizer)
        llm.warmup(2)
        for _ in range(4):
            arrival = threading.Thread(
                target=llm.generate, args=(self._prompt(8192),), kwargs={"max_new_tokens": 1}
            )
            with llm.stream(self._prompt(128), max_new_tokens=8192) as stream:
                list(islice(stream, 8))
                times = [time.perf_counter()]
                arrival.start()
                for _ in stream:
                    times.append(time.perf_counter())
                    if not arrival.is_alive():
                        break
            gaps.append(max(later - earlier for earlier, later in pairwise(times)))
        case = "longest gap while an 8,192-token prompt arrives"
        yield Result(NAME, case, "ms", 1e3 * median(gaps), note=self._note)

    def quantized(self) -> Iterator[Result]:
        llm = self._load(quantize="int4")
        for label in ("batch of 64", "batch of 256"):
            calls = self.cases[label][:3]
            yield self._result(f"int4, {label}", calls, time_batches(llm, calls, self.model.device))

    def _load(self, **options: Any) -> LLM:
        _ = self.model.llm  # which is checked, so that a wrong generator is not timed
        return load(self.model.model, device=self.model.device, dtype=self.model.dtype, **options)

    def _result(self, case: str, calls: list[Call], seconds: float, vllm: Rival = NO_RIVAL) -> Result:
        return replace(call_result(NAME, case, calls[0], seconds, vllm, case), note=self._note)

    @property
    def _note(self) -> str:
        return f"a tiny model, and sizes divided by {self.divisor}" if self.divisor > 1 else ""

    def _batch(self, rows: int) -> Call:
        count = self._scaled(rows)
        return Call([self._prompt(128) for _ in range(count)], [self._scaled(256)] * count)

    def _prompt(self, length: int) -> list[int]:
        return self._random.choices(range(self.model.settings["vocab_size"]), k=self._scaled(length))

    def _scaled(self, count: int) -> int:
        return max(count // self.divisor, 1)

    @functools.cached_property
    def _random(self) -> random.Random:
        return random.Random(1)


def _word_tokenizer(vocab_size: int) -> Any:
    """Every token is a word, so that each gives a stream a piece of text."""
    core = tokenizers.Tokenizer(tokenizers.models.WordLevel({f"w{i}": i for i in range(vocab_size)}, "w0"))
    return transformers.PreTrainedTokenizerFast(tokenizer_object=core)
