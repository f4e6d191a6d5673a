"""Throughput and latency with many requests, beside vLLM."""

import functools
import random
import threading
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from itertools import islice, pairwise
from typing import Any

import tokenizers
import torch
import transformers

from fusewright.bench import vllm_baseline
from fusewright.bench.calls import Call, median, time_batches, time_calls
from fusewright.bench.decode import Bench
from fusewright.bench.quantized import SMALL
from fusewright.bench.results import Job, Result
from fusewright.bench.shapes import SHAPES
from fusewright.llm import LLM, load

NAME, MODEL = "batching", "qwen2.5-1.5b"

MIXED, CACHED = "512 requests of mixed lengths", "first token, 4,096 cached tokens + 64 new"
LOGPROBS = "batch of 64, logprobs=5"
OVER_VLLM = {"batch of 64": 1.15, "batch of 256": 1.1, MIXED: 1.1}
THREADS_SHARE, LOGPROBS_SHARE = 0.9, 0.95  # of a plain batch of 64
MAX_GAP_MS, CACHED_MS = 20.0, 8.0


def jobs(dtype: torch.dtype, device: torch.device, baselines: bool) -> list[Job]:
    """A CPU runs a tiny model, on a 64th as many requests and tokens."""
    on_gpu = device.type == "cuda"
    model = Bench(MODEL, SHAPES[MODEL] if on_gpu else SMALL, dtype, device, baselines)
    bench = BatchingBench(model, 1 if on_gpu else 64)
    return [
        *[Job(label, functools.partial(bench.offline, label)) for label in bench.cases],
        Job("64 threads", bench.threads),
        Job("longest gap", bench.longest_gap),
        Job("quantised batches", bench.quantized),
    ]


@dataclass
class BatchingBench:
    model: Bench
    divisor: int
    rates: dict[str, float] = field(default_factory=dict)

    @functools.cached_property
    def cases(self) -> dict[str, list[Call]]:
        """The first call of each is a warm-up. No two share a prefix, but for those that are meant to."""
        draw = random.Random(0)
        lengths = [(draw.randint(32, 4096), draw.randint(16, 512)) for _ in range(self._scaled(512))]
        prefix = self._prompt(4096)
        return {
            **{f"batch of {rows}": [self._batch(rows) for _ in range(4)] for rows in (1, 8, 64, 256)},
            LOGPROBS: [self._batch(64)._replace(logprobs=5) for _ in range(4)],
            MIXED: [
                Call([self._prompt(p) for p, _ in lengths], [self._scaled(n) for _, n in lengths])
                for _ in range(2)
            ],
            CACHED: [Call([prefix + self._prompt(64)], [1]) for _ in range(10)],
        }

    def offline(self, label: str) -> Iterator[Result]:
        calls = self.cases[label]
        llm = self._load(prefix_caching=True) if label == CACHED else self.model.llm
        seconds = time_batches(llm, calls, self.model.device)
        rivals, note = self._vllm.rivals(label), self._vllm.note
        if label == CACHED:
            rivals = {name: 1e3 * value for name, value in rivals.items()}
            yield self._result(label, "ms", 1e3 * seconds, CACHED_MS, rivals, note)
            return
        total = sum(calls[0].new_tokens)
        self.rates[label], rivals = total / seconds, {name: total / value for name, value in rivals.items()}
        target = OVER_VLLM.get(label, 0) * rivals.get("vLLM", 0)
        if label == LOGPROBS:
            target = LOGPROBS_SHARE * self.rates.get("batch of 64", 0)
        yield self._result(label, "tokens/s", self.rates[label], target, rivals, note)

    def threads(self) -> Iterator[Result]:
        llm, calls = self._load(continuous_batching=True), self.cases["batch of 64"]
        llm.warmup(len(calls[0].prompts))
        with ThreadPoolExecutor(len(calls[0].prompts)) as pool:

            def run(call: Call) -> list[Any]:
                return list(
                    pool.map(lambda p, n: llm.generate(p, max_new_tokens=n), call.prompts, call.new_tokens)
                )

            rate = sum(calls[0].new_tokens) / time_calls(run, calls, self.model.device)
        target = THREADS_SHARE * self.rates.get("batch of 64", 0)
        yield self._result("64 threads, continuous batching", "tokens/s", rate, target)

    def longest_gap(self) -> Iterator[Result]:
        """Between two tokens of a stream, as its reader sees them, during another thread's prefill."""
        llm, gaps = (
            self._load(
                continuous_batching=True, tokenizer=_word_tokenizer(self.model.settings["vocab_size"])
            ),
            [],
        )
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
        yield self._result(
            "longest gap while an 8,192-token prompt arrives", "ms", 1e3 * median(gaps), MAX_GAP_MS
        )

    def quantized(self) -> Iterator[Result]:
        llm = self._load(quantize="int4")
        for label in ("batch of 64", "batch of 256"):
            calls = self.cases[label][:3]
            rate = sum(calls[0].new_tokens) / time_batches(llm, calls, self.model.device)
            yield self._result(f"int4, {label}", "tokens/s", rate)

    @functools.cached_property
    def _vllm(self) -> vllm_baseline.Timings:
        return vllm_baseline.measure(self.model, self.cases)

    def _load(self, **options: Any) -> LLM:
        _ = self.model.llm  # which is checked, so that a wrong generator is not timed
        return load(self.model.model, device=self.model.device, dtype=self.model.dtype, **options)

    def _result(
        self, case: str, unit: str, ours: float, target: float = 0, rivals: dict[str, float] | None = None,
        note: str = "",
    ) -> Result:  # fmt: skip
        if self.divisor > 1:
            note = f"a tiny model, and sizes divided by {self.divisor}"
        return Result(
            NAME,
            case,
            unit,
            ours,
            rivals or {},
            None,
            target if self.model.has_targets and target else None,
            note,
        )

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
