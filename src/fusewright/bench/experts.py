"""Mixtures of experts: unquantised beside vLLM, and from GGUF files beside llama.cpp, on the same weights."""

import random
import warnings
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import torch

from fusewright.bench import (
    experts_check,
    experts_loading,
    gguf_experts,
    gguf_files,
    llama_cpp_baseline,
    vllm_baseline,
)
from fusewright.bench.calls import CALLS, NO_RIVAL, Call, Case, Rival, call_result, time_batches
from fusewright.bench.models import FIRST_TOKEN, ONE
from fusewright.bench.results import Job, Result
from fusewright.bench.shapes import MOE_SHAPES, initial_model, shape, spreading_embedding_std
from fusewright.bench.training import free_memory
from fusewright.bench.vllm_worker import Recipe, draw_weights
from fusewright.llm import LLM, load

NAME, UNQUANTIZED = "experts", "unquantised"
BATCH = Case("batch of 8", rows=8)
CHECK = Case("check", prompt=32, new=192, rows=8)  # with one more row, it is replayed in a single prefill

PLAN = {  # by model and format
    ("qwen3-30b-a3b", UNQUANTIZED): (ONE, BATCH, FIRST_TOKEN),
    ("qwen3-30b-a3b", "Q4_K_M"): (ONE,),
    ("gpt-oss-20b", "MXFP4"): (ONE,),
    ("qwen3.6-35b-a3b", "Q4_K_M"): (ONE,),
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
    timed = [MoEBench(model, format, dtype, device, baselines).job() for model, format in PLAN]
    loading = Job(f"{NAME} loading", partial(experts_loading.run, NAME, device), part="loading")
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
        self.divisor = 1 if self.on_gpu else CPU_DIVISOR
        self.cases = [case.scaled(self.divisor) for case in PLAN[self.name, self.format]]

    def job(self) -> Job:
        if self.format == UNQUANTIZED:
            part, rival, is_installed = self.name, self.time_vllm, vllm_baseline.is_installed
        else:
            part, rival = f"{self.name}-{self.format.lower()}", self.time_llama_cpp
            is_installed = llama_cpp_baseline.is_installed
        before = rival if self.baselines and is_installed(self.device) else None
        return Job(f"{NAME} {self.name} {self.format}", self.run, before, part)

    def time_vllm(self) -> Rival:
        return vllm_baseline.time_cases(self.model, self.calls, recipe(self.model))

    def time_llama_cpp(self) -> Rival:
        return llama_cpp_baseline.time_cases(self._write_gguf, self.cases, self.device)

    def run(self, rival: Rival = NO_RIVAL) -> Iterator[Result]:
        free_memory()  # the weights of the job before
        llm = self._load_drawn() if self.format == UNQUANTIZED else self._load_gguf()
        checked, config = self.calls[CHECK.label][-1], self.model.config
        ours = experts_check.check(self.label, llm, checked)
        uniform = experts_check.uniform_spread(config.num_experts, config.num_experts_per_tok, CHECK.rows)
        spread = f"of {config.num_experts} a layer; a uniform router gives {uniform:.1f}"
        if CHECK.label in rival.answers:
            theirs = experts_check.replay(llm, checked.prompts, rival.answers[CHECK.label])
            if experts_check.has_our_weights(theirs, ours):
                spread += f", and {rival.name}'s tokens {theirs.spread:.1f}"
            else:
                warnings.warn(f"{rival.name} is left out: its tokens are not this model's", stacklevel=1)
                rival = NO_RIVAL
        for case in self.cases:
            calls = self.calls[case.label]
            seconds = time_batches(llm, calls, self.device)
            yield call_result(NAME, f"{self.label}, {case.label}", calls[0], seconds, rival, case.label)
        yield Result(NAME, f"{self.label}, spread of a {BATCH.label}", "experts", ours.spread, note=spread)

    def _load_drawn(self) -> LLM:
        """We share the model's weights, so they exist once."""
        weights = draw_weights(recipe(self.model), self.dtype, self.device)
        self.model.load_state_dict(dict(weights), assign=True)
        return load(self.model, device=self.device, dtype=self.dtype)

    def _load_gguf(self) -> LLM:
        with gguf_files.temporary(self._write_gguf) as file:
            return load(file, device=self.device, dtype=self.dtype)

    def _write_gguf(self, file: Path) -> None:
        gguf_experts.write_random(file, self.model.config, self.format)

    @cached_property
    def model(self) -> Any:
        """It starts without weights."""
        return initial_model(self.settings, self.dtype, "meta")

    @cached_property
    def calls(self) -> dict[str, list[Call]]:
        generator, vocab_size = random.Random(0), self.settings["vocab_size"]
        counts = [*((case, CALLS) for case in self.cases), (CHECK.scaled(self.divisor), 2)]
        return {case.label: [case.draw(generator, vocab_size) for _ in range(n)] for case, n in counts}
