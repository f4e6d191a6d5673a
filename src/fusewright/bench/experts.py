"""Mixtures of experts: unquantised beside vLLM, and from GGUF files beside llama.cpp, on the same weights.

A rival runs first, and has left the GPU when we load.
"""

import gc
import random
import tempfile
import warnings
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import torch

from fusewright.bench import experts_check, experts_loading, gguf_experts, llama_cpp_baseline, vllm_baseline
from fusewright.bench.calls import Call, time_batches
from fusewright.bench.decode import Case
from fusewright.bench.models import FIRST_TOKEN, ONE
from fusewright.bench.results import Job, Result
from fusewright.bench.shapes import MOE_SHAPES, initial_model, shape, spreading_embedding_std
from fusewright.bench.vllm_worker import Recipe, draw_weights
from fusewright.llm import LLM, load

NAME, UNQUANTIZED = "experts", "unquantised"
BATCH = Case("batch of 8", rows=8)
CHECK = Case("check", prompt=32, new=192, rows=8)  # with one more row, it is replayed in a single prefill
CALLS = 4  # the first is a warm-up


@dataclass(frozen=True)
class Target:
    absolute: float | None = None
    over_rival: float | None = None

    def value(self, rivals: Mapping[str, float]) -> float | None:
        """Both must be met."""
        relative = [self.over_rival * rate for rate in rivals.values()] if self.over_rival else []
        return max(filter(None, [self.absolute, *relative]), default=None)


Plan = dict[tuple[str, str], list[tuple[Case, Target]]]  # by model and format
PLAN: Plan = {
    ("qwen3-30b-a3b", UNQUANTIZED): [
        (ONE, Target(370)),
        (BATCH, Target(None, 1.25)),
        (FIRST_TOKEN, Target(49)),
    ],
    ("qwen3-30b-a3b", "Q4_K_M"): [(ONE, Target(520, 1.8))],
    ("gpt-oss-20b", "MXFP4"): [(ONE, Target(500, 1.5))],
    ("qwen3.6-35b-a3b", "Q4_K_M"): [(ONE, Target(520, 1.8))],
}

# What a CPU runs in their place, on a 16th as many tokens. Q4_K needs widths that are multiples of 256.
_TINY = {"head_dim": 64, "num_experts_per_tok": 2, "tie_word_embeddings": False}
_TINY_QWEN = _TINY | {"num_experts": 6, "moe_intermediate_size": 256}
_TINY_QWEN3_6 = _TINY_QWEN | {
    "shared_expert_intermediate_size": 256,
    "layer_types": ["linear_attention", "full_attention"],
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 64,
    "linear_value_head_dim": 64,
}
_TINY_GPT_OSS = _TINY | {"num_local_experts": 6, "max_position_embeddings": 131_072}
TINY_SHAPES = {
    "qwen3-30b-a3b": shape("qwen3_moe", 256, 256, 2, 4, 2, 512, **_TINY_QWEN, norm_topk_prob=True),
    "qwen3.6-35b-a3b": shape("qwen3_5_moe_text", 256, 256, 2, 4, 2, 512, **_TINY_QWEN3_6),
    "gpt-oss-20b": shape("gpt_oss", 96, 96, 2, 4, 2, 512, **_TINY_GPT_OSS),
}
CPU_DIVISOR = 16


def jobs(dtype: torch.dtype, device: torch.device, baselines: bool) -> list[Job]:
    def run(model: str, format: str) -> Iterator[Result]:
        gc.collect()  # the weights of the job before
        torch.cuda.empty_cache()
        return MoEBench(model, format, dtype, device, baselines).run()

    timed = [Job(f"{NAME} {model} {format}", partial(run, model, format)) for model, format in PLAN]
    loading = Job(f"{NAME} loading", partial(experts_loading.run, NAME, device))
    return [loading, *timed] if device.type == "cuda" else timed


def recipe(model: Any) -> Recipe:
    """For a model that has only matrices, and norms that scale by their plain weight."""
    weights: Recipe = {}
    for name, weight in model.named_parameters():
        mean, std = (1.0, 0.2) if weight.ndim == 1 else (0.0, weight.shape[-1] ** -0.5)
        if weight is model.get_input_embeddings().weight:
            std = spreading_embedding_std(model.config)
        weights[name] = list(weight.shape), mean, std
    return weights


@dataclass
class Rival:
    name: str = ""
    note: str = ""
    seconds: dict[str, float] = field(default_factory=dict)  # of a call, by case
    answers: list[list[int]] | None = None  # to the call that is checked


@dataclass
class MoEBench:
    name: str
    format: str
    dtype: torch.dtype
    device: torch.device
    baselines: bool

    def __post_init__(self) -> None:
        self.on_gpu = self.device.type == "cuda"
        self.label = f"{'' if self.on_gpu else 'a tiny '}{self.name}, {self.format}"
        self.settings = (MOE_SHAPES if self.on_gpu else TINY_SHAPES)[self.name]
        self.cases = [(self._scaled(case), target) for case, target in PLAN[self.name, self.format]]

    def run(self) -> Iterator[Result]:
        llm, rival = self._load_drawn() if self.format == UNQUANTIZED else self._load_gguf()
        checked, config = self.calls[CHECK.label][-1], self.model.config
        ours = experts_check.check(self.label, llm, checked)
        uniform = experts_check.uniform_spread(config.num_experts, config.num_experts_per_tok, CHECK.rows)
        spread = f"of {config.num_experts} a layer; a uniform router gives {uniform:.1f}"
        if rival.answers is not None:
            theirs = experts_check.replay(llm, checked.prompts, rival.answers)
            if experts_check.has_our_weights(theirs, ours):
                spread += f", and {rival.name}'s tokens {theirs.spread:.1f}"
            else:
                warnings.warn(f"{rival.name} is left out: its tokens are not this model's", stacklevel=1)
                rival = Rival()
        for case, target in self.cases:
            yield self._time(llm, case, target, rival)
        yield Result(NAME, f"{self.label}, spread of a {BATCH.label}", "experts", ours.spread, note=spread)

    def _time(self, llm: LLM, case: Case, target: Target, rival: Rival) -> Result:
        def value(seconds: float) -> float:
            return 1e3 * seconds if case.new == 1 else case.rows * case.new / seconds

        ours = value(time_batches(llm, self.calls[case.label], self.device))
        rivals = {rival.name: value(rival.seconds[case.label])} if case.label in rival.seconds else {}
        goal = target.value(rivals) if self.on_gpu and self.dtype == torch.bfloat16 else None
        unit = "ms" if case.new == 1 else "tokens/s"
        return Result(NAME, f"{self.label}, {case.label}", unit, ours, rivals, None, goal, rival.note)

    def _load_drawn(self) -> tuple[LLM, Rival]:
        """We share the model's weights, so they exist once."""
        weights, rival = recipe(self.model), Rival()
        if self.baselines and self.on_gpu:
            rival = self._vllm(weights)
        self.model.load_state_dict(dict(draw_weights(weights, self.dtype, self.device)), assign=True)
        return load(self.model, device=self.device, dtype=self.dtype), rival

    def _vllm(self, weights: Recipe) -> Rival:
        timings = vllm_baseline.measure_drawn(self.name, self.model, self.calls, weights)
        return Rival("vLLM", timings.note, timings.seconds, timings.answers.get(CHECK.label))

    def _load_gguf(self) -> tuple[LLM, Rival]:
        rival = Rival("llama.cpp")
        with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
            gguf_experts.write_random(file := Path(folder) / "model.gguf", self.model.config, self.format)
            for case, _ in self.cases:
                if self.baselines and (theirs := llama_cpp_baseline.measure(file, case, self.device)):
                    rival.seconds[case.label] = case.rows * case.new / theirs.rate
                    rival.note = f"llama.cpp {theirs.version}"
            return load(file, device=self.device, dtype=self.dtype), rival

    @cached_property
    def model(self) -> Any:
        """It starts without weights."""
        return initial_model(self.settings, self.dtype, "meta")

    @cached_property
    def calls(self) -> dict[str, list[Call]]:
        """By case. No prompt comes twice, so none is found in a prefix cache."""
        generator, vocabulary = random.Random(0), range(self.settings["vocab_size"])

        def call(case: Case) -> Call:
            prompts = [generator.choices(vocabulary, k=case.prompt) for _ in range(case.rows)]
            return Call(prompts, [case.new] * case.rows)

        timed = {case.label: [call(case) for _ in range(CALLS)] for case, _ in self.cases}
        return timed | {CHECK.label: [call(self._scaled(CHECK)) for _ in range(2)]}

    def _scaled(self, case: Case) -> Case:
        divisor = 1 if self.on_gpu else CPU_DIVISOR
        return replace(case, prompt=case.prompt // divisor, new=max(case.new // divisor, 1))
