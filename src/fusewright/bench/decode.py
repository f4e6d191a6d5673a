"""Timing the generator, through its public `generate`, beside transformers."""

import copy
import functools
import statistics
import tempfile
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch

from fusewright.bench import processes, timing
from fusewright.bench.calls import Case
from fusewright.bench.results import Job, Mismatch, Result
from fusewright.bench.shapes import SHAPES, initial_model, parse_shape, random_model
from fusewright.llm import LLM, load
from fusewright.llm.models.registry import family_of
from fusewright.llm.models.spec import ModelSpec
from fusewright.testing import Difference

SAMPLING = {"temperature": 0.7, "top_k": 50, "top_p": 0.9, "repetition_penalty": 1.1}

GREEDY = Case("greedy")
SAMPLED = Case("sampled", options=SAMPLING)
NUCLEUS = Case("top-p alone", options={"temperature": 0.7, "top_k": 0, "top_p": 0.9}, baselines=())
SHORT = Case("decode only", decode_only=True)
LONG = Case("decode only after 8,192", prompt=8192, decode_only=True)
BATCH = Case("batch of 8", rows=8)
PROMPT = Case("2,048-token prompt", prompt=2048, new=1)
PARTS = {"short": (GREEDY, SAMPLED, NUCLEUS, replace(SHORT, baselines=())), "long": (LONG, BATCH, PROMPT)}

# Shapes that no tile was tuned for. A brief run is enough to show a performance cliff.
UNTUNED = ("qwen3-0.6b", "llama-3.1-8b", "smollm2-135m")
BRIEF = (
    Case("decode only, 64 tokens", new=64, decode_only=True, baselines=("eager",)),
    Case("batch of 8, decode only, 64 tokens", new=64, rows=8, decode_only=True, baselines=("eager",)),
    replace(PROMPT, baselines=("eager",)),
)
KERNEL_CACHES = ("empty", "warm")  # the second start finds what the first left


def jobs(dtype: torch.dtype, device: torch.device, baselines: bool, shape: str | None) -> list[Job]:
    if device.type == "cpu":
        name, settings = parse_shape(shape or "smollm2-135m")
        cases = [replace(case, label=f"{case.label}, 16 tokens", new=16) for case in (GREEDY, SAMPLED, BATCH)]
        return Bench(name, settings, dtype, device, baselines).jobs(cases, "short")
    name, settings = parse_shape(shape or "qwen2.5-1.5b")
    main = Bench(name, settings, dtype, device, baselines)
    planned = [
        Job(f"decode {name} memory", main.memory, part="short"),
        *[job for part, cases in PARTS.items() for job in main.jobs(cases, part)],
        Job("decode start-up", main.startup, main.time_startup, "short"),
    ]
    if not shape:
        for other, brief in {"llama-3.2-1b": (SHORT,), **dict.fromkeys(UNTUNED, BRIEF)}.items():
            planned += Bench(other, SHAPES[other], dtype, device, baselines).jobs(brief, "shapes")
    return planned


@dataclass
class Bench:
    """One model shape. Our generator and transformers run on the very same weights."""

    name: str
    settings: dict[str, Any]
    dtype: torch.dtype
    device: torch.device
    baselines: bool

    @functools.cached_property
    def model(self) -> Any:
        return random_model(self.settings, self.dtype, self.device)

    @property
    def skeleton(self) -> Any:
        """The model without weights, which needs no GPU."""
        return initial_model(self.settings, self.dtype, "meta")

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
    def roofline(self) -> timing.Roofline:
        return timing.roofline(self.device, self.dtype)

    def jobs(self, cases: Sequence[Case], part: str = "") -> list[Job]:
        return [
            Job(f"decode {self.name} {c.label}", functools.partial(self.speed, c), part=part) for c in cases
        ]

    def speed(self, case: Case) -> Iterator[Result]:
        rate = throughput(self.llm, case, self.device)
        share = self.min_time(case) * rate or None
        baselines = self._transformers(case) if self.baselines and case.baselines else {}
        note = "" if case.new == 1 else self.launches(case.rows)
        yield Result(self.name, case.label, "tokens/s", rate, baselines, share, note)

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
        peak = torch.cuda.max_memory_allocated(self.device) / 2**20
        note = f"weights {weights / 2**20:,.0f}, cache {cache / 2**20:,.0f}"
        yield Result(self.name, "peak memory after 8,192", "MiB", peak, note=note)

    def time_startup(self) -> dict[str, float]:
        """From `load` to the first token, in fresh processes."""
        arguments = self.settings, self.dtype, self.device
        with tempfile.TemporaryDirectory() as cache:
            return {
                state: processes.call(_first_token, *arguments, environment={"TRITON_CACHE_DIR": cache})
                for state in KERNEL_CACHES
            }

    def startup(self, times: Mapping[str, float]) -> Iterator[Result]:
        _ = self.llm  # which is checked, so that a wrong generator's time is not reported
        for state, seconds in times.items():
            yield Result(self.name, f"to first token, {state} kernel cache", "s", seconds)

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


def _first_token(settings: dict[str, Any], dtype: torch.dtype, device: torch.device) -> float:
    model = random_model(settings, dtype, device)
    prompt = [token % settings["vocab_size"] for token in range(GREEDY.prompt)]
    return timing.wall_time(lambda: load(model, device=device).generate(prompt, max_new_tokens=1), device)
