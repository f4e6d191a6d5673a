"""Timing the generator, through its public `generate`, beside transformers."""

import copy
import functools
import json
import os
import statistics
import subprocess
import sys
import tempfile
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch

from fusewright.bench import timing
from fusewright.bench.results import Job, Mismatch, Result
from fusewright.bench.shapes import SHAPES, random_model
from fusewright.llm import LLM, load
from fusewright.llm.models.registry import family_of
from fusewright.llm.models.spec import ModelSpec
from fusewright.testing import Difference

SAMPLING = {"temperature": 0.7, "top_k": 50, "top_p": 0.9, "repetition_penalty": 1.1}


@dataclass(frozen=True)
class Case:
    label: str
    prompt: int = 128
    new: int = 256  # 1 makes it a test of prefill
    rows: int = 1
    decode_only: bool = False  # leaves out the time to the first token
    options: Mapping[str, Any] = field(default_factory=dict)
    baselines: tuple[str, ...] = ("eager", "compiled")


GREEDY = Case("greedy")
SAMPLED = Case("sampled", options=SAMPLING)
NUCLEUS = Case("top-p alone", options={"temperature": 0.7, "top_k": 0, "top_p": 0.9}, baselines=())
SHORT = Case("decode only", decode_only=True)
LONG = Case("decode only after 8,192", prompt=8192, decode_only=True)
BATCH = Case("batch of 8", rows=8)
PROMPT = Case("2,048-token prompt", prompt=2048, new=1)
CASES = (GREEDY, SAMPLED, NUCLEUS, replace(SHORT, baselines=()), LONG, BATCH, PROMPT)

# Shapes that no tile was tuned for. A brief run is enough to show a performance cliff.
UNTUNED = ("qwen3-0.6b", "llama-3.1-8b", "smollm2-135m")
BRIEF = (
    Case("decode only, 64 tokens", new=64, decode_only=True, baselines=("eager",)),
    Case("batch of 8, decode only, 64 tokens", new=64, rows=8, decode_only=True, baselines=("eager",)),
    replace(PROMPT, baselines=("eager",)),
)

# Tokens per second. Sampling's target is a share of what greedy decoding has just measured.
TARGETS = {
    "qwen2.5-1.5b": {GREEDY.label: 750, LONG.label: 640, BATCH.label: 4000, PROMPT.label: 100_000},
    "llama-3.2-1b": {SHORT.label: 1030},
}
SAMPLED_SHARE = 0.95
STARTUP_SECONDS = {"empty": 6, "warm": 5}


def jobs(
    shape: tuple[str, dict[str, Any]] | None, dtype: torch.dtype, device: torch.device, baselines: bool
) -> list[Job]:
    if device.type == "cpu":
        name, settings = shape or ("smollm2-135m", SHAPES["smollm2-135m"])
        cases = [replace(case, label=f"{case.label}, 16 tokens", new=16) for case in (GREEDY, SAMPLED, BATCH)]
        return Bench(name, settings, dtype, device, baselines).jobs(cases)
    name, settings = shape or ("qwen2.5-1.5b", SHAPES["qwen2.5-1.5b"])
    main = Bench(name, settings, dtype, device, baselines)
    planned = [
        Job(f"decode {name} memory", main.memory),
        *main.jobs(CASES),
        Job("decode start-up", main.startup),
    ]
    if shape is None:
        planned += Bench("llama-3.2-1b", SHAPES["llama-3.2-1b"], dtype, device, baselines).jobs([SHORT])
        for other in UNTUNED:
            planned += Bench(other, SHAPES[other], dtype, device, baselines).jobs(BRIEF)
    return planned


@dataclass
class Bench:
    """One model shape. Our generator and transformers run on the very same weights."""

    name: str
    settings: dict[str, Any]
    dtype: torch.dtype
    device: torch.device
    baselines: bool
    measured: dict[str, float] = field(default_factory=dict)

    @functools.cached_property
    def model(self) -> Any:
        return random_model(self.settings, self.dtype, self.device)

    def load(self) -> LLM:
        return load(self.model, device=self.device, dtype=self.dtype)

    @functools.cached_property
    def llm(self) -> LLM:
        llm = self.load()
        ids = self._prompts(Case("check", prompt=96))
        with torch.no_grad():
            plain = self.model(ids).logits[0].cpu()
            exact = copy.deepcopy(self.model).to(torch.float32 if plain.itemsize == 2 else torch.float64)(ids)
        ours = llm.logits(ids[0].tolist(), prefill=48).to(self.dtype)
        if not (difference := Difference.between("logits", ours, plain, exact.logits[0].double().cpu())).ok:
            raise Mismatch(f"decode {self.name} is wrong: {difference}")
        return llm

    @property
    def has_targets(self) -> bool:
        """Whether the targets were set for this model and dtype."""
        return self.name in TARGETS and self.dtype == torch.bfloat16 and self.device.type == "cuda"

    @property
    def targets(self) -> Mapping[str, float]:
        if not self.has_targets:
            return {}
        greedy = self.measured.get(GREEDY.label)
        return {**TARGETS[self.name], **({SAMPLED.label: SAMPLED_SHARE * greedy} if greedy else {})}

    @property
    def roofline(self) -> timing.Roofline:
        return timing.roofline(self.device, self.dtype)

    def jobs(self, cases: Sequence[Case]) -> list[Job]:
        return [
            Job(f"decode {self.name} {case.label}", functools.partial(self.speed, case)) for case in cases
        ]

    def speed(self, case: Case) -> Iterator[Result]:
        rate = self.measured[case.label] = throughput(self.llm, case, self.device)
        share, target = self.min_time(case) * rate or None, self.targets.get(case.label)
        baselines = self._transformers(case) if self.baselines and case.baselines else {}
        note = "" if case.new == 1 else self.launches(case.rows)
        yield Result(self.name, case.label, "tokens/s", rate, baselines, share, target, note)

    def _transformers(self, case: Case) -> dict[str, float]:
        ids = self._prompts(case)
        options = {"do_sample": bool(case.options), "pad_token_id": 0, **case.options}

        def generate(new: int, **mode: Any) -> int:
            out = self.model.generate(
                ids, attention_mask=torch.ones_like(ids), max_new_tokens=new, **options, **mode
            )
            return out[:, case.prompt :].numel()

        rates = {"eager": _rate(case, self.device, generate, repeats=1)}
        # Given a static cache, it compiles its decode step into a CUDA graph.
        if self.device.type == "cuda" and "compiled" in case.baselines:
            if case != SAMPLED:  # which has the shapes of the case before it
                # Give it a cache of just the right length, and a compilation for just these shapes.
                for kept in ("_cache", "_previous_max_cache_length"):
                    vars(self.model).pop(kept, None)
                torch.compiler.reset()
            try:
                rates["compiled"] = _rate(
                    case, self.device, functools.partial(generate, cache_implementation="static"), 3
                )
            except RuntimeError as error:
                warnings.warn(f"transformers could not compile {case.label}: {error}", stacklevel=1)
        return rates

    def memory(self) -> Iterator[Result]:
        prompt, llm = self._prompts(LONG)[0].tolist(), self.llm
        torch.cuda.reset_peak_memory_stats(self.device)
        llm.generate(prompt, max_new_tokens=LONG.new)
        weights, cache = self._weights() * self.dtype.itemsize, self._cache_bytes(LONG.prompt + LONG.new)
        target = (weights + 2 * cache) / 2**20 + 1024
        peak = torch.cuda.max_memory_allocated(self.device) / 2**20
        note = f"weights {weights / 2**20:,.0f}, cache {cache / 2**20:,.0f}"
        yield Result(self.name, "peak memory after 8,192", "MiB", peak, target=target, note=note)

    def startup(self) -> Iterator[Result]:
        """In fresh processes: once with an empty kernel cache, and once with what that run left."""
        _ = self.llm  # which is checked, so that a wrong generator is not timed
        arguments = json.dumps([self.settings, str(self.dtype).removeprefix("torch."), str(self.device)])
        with tempfile.TemporaryDirectory() as cache:
            for state, target in STARTUP_SECONDS.items():
                command = [sys.executable, "-m", __name__, arguments]
                env = {**os.environ, "TRITON_CACHE_DIR": cache}
                seconds = float(subprocess.run(command, env=env, check=True, stdout=subprocess.PIPE).stdout)
                case = f"to first token, {state} kernel cache"
                yield Result(self.name, case, "s", seconds, target=target if self.has_targets else None)

    def _prompts(self, case: Case) -> torch.Tensor:
        return _prompts(case, self.settings["vocab_size"]).to(self.device)

    def _weights(self) -> int:
        return sum(parameter.numel() for parameter in self.model.parameters())

    def _cache_bytes(self, positions: float) -> float:
        """Of the KV cache, and of recurrent states, which a step both reads and writes."""
        spec = self._spec
        kv = sum(2 * layer.kv_size * min(positions, layer.window) for layer in spec.kv_layers.values())
        states = sum(layer.matrix_elements for layer in spec.recurrent_layers.values())
        return kv * self.dtype.itemsize + 2 * states * torch.float32.itemsize

    @functools.cached_property
    def _spec(self) -> ModelSpec:
        return family_of(self.settings["model_type"]).build_spec(self.model.config)

    def min_time(self, case: Case) -> float:
        """Per token: reading the weights and the KV cache, or for prefill the layers' GEMMs."""
        spec, roofline = self._spec, self.roofline
        head = spec.vocab_size * spec.hidden_size
        per_layer_table = spec.vocab_size * len(spec.layers) * spec.per_layer_size
        layers = self._weights() - head * (1 if spec.tie_word_embeddings else 2) - per_layer_table
        if case.new == 1:
            scores = sum(layer.q_size * min(case.prompt, layer.window) for layer in spec.attentions.values())
            return roofline.min_time(0, 2 * (layers + scores))
        size = (layers + head) * self.dtype.itemsize / case.rows + self._cache_bytes(
            case.prompt + case.new / 2
        )
        return roofline.min_time(size, 2 * (layers + head))

    def launches(self, rows: int) -> str:
        if self.llm.backend == "reference":
            return "reference path"
        return f"{self.llm._frontend.engine().loop.runner.num_launches(rows)} launches a step"


def throughput(llm: LLM, case: Case, device: torch.device) -> float:
    """Our throughput, in tokens per second."""
    prompts = _prompts(case, llm.config.vocabulary).tolist()

    def generate(new: int) -> int:
        if case.rows == 1:
            return len(llm.generate(prompts[0], max_new_tokens=new, **case.options).token_ids)
        return sum(len(c.token_ids) for c in llm.generate_batch(prompts, max_new_tokens=new, **case.options))

    return _rate(case, device, generate, repeats=5)


def _prompts(case: Case, vocabulary: int) -> torch.Tensor:
    return torch.randint(vocabulary, (case.rows, case.prompt), generator=torch.Generator().manual_seed(0))


def _rate(case: Case, device: torch.device, generate: Callable[[int], int], repeats: int) -> float:
    def seconds(new: int, times: int) -> float:
        def run() -> None:
            if (count := generate(new)) != new * case.rows:
                raise Mismatch(f"{case.label}: {count} tokens came, not {new * case.rows}")

        return statistics.median(timing.wall_time(run, device) for _ in range(times))

    seconds(case.new, 1)  # compiles, and lets libraries plan for every length
    if case.new == 1:
        return case.prompt / seconds(1, 5)
    whole = seconds(case.new, repeats)
    return (
        case.rows * (case.new - 1) / (whole - seconds(1, 3))
        if case.decode_only
        else case.rows * case.new / whole
    )


def _first_token(settings: dict[str, Any], dtype: str, device: str) -> float:
    model = random_model(settings, getattr(torch, dtype), device)
    prompt = [token % settings["vocab_size"] for token in range(GREEDY.prompt)]
    return timing.wall_time(
        lambda: load(model, device=device).generate(prompt, max_new_tokens=1), model.device
    )


if __name__ == "__main__":
    print(_first_token(*json.loads(sys.argv[1])))
