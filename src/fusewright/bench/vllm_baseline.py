"""vLLM as a baseline, in a process of its own."""

import importlib.util
import json
import os
import subprocess
import sys
import tempfile
import warnings
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import torch
import transformers

from fusewright.bench.calls import Call, median
from fusewright.bench.decode import Bench
from fusewright.bench.vllm_worker import Recipe
from fusewright.llm.backends.torch_runner import MAX_BATCH
from fusewright.llm.loader.files import Files

VARIABLE = "FUSEWRIGHT_VLLM_PYTHON"
CACHE_BYTES = 24 * 2**30  # more than any case needs
MOE_CACHE_BYTES = 2 * 2**30  # beside weights that nearly fill the GPU
# vLLM's default graphs serve steps of up to 512 tokens, but under our `max_num_seqs` it would stop at 16.
MOE_CAPTURE_SIZES = [2**power for power in range(10)]

Cases = Mapping[str, Sequence[Call]]
T = TypeVar("T")


class Timings(NamedTuple):
    version: str
    seconds: dict[str, float]  # by case
    answers: dict[str, list[list[int]]]  # to each case's last call

    def rivals(self, case: str) -> dict[str, float]:
        return {"vLLM": self.seconds[case]} if self.seconds else {}

    @property
    def note(self) -> str:
        return f"vLLM {self.version}" if self.seconds else ""


NO_TIMINGS = Timings("", {}, {})


class Rates(NamedTuple):
    version: str
    rates: dict[str, float]  # tokens per second, by case


def measure(bench: Bench, cases: Cases) -> Timings:
    if not bench.baselines or bench.device.type != "cuda":
        return NO_TIMINGS
    return _if_installed(time_cases, bench.name, bench.model, cases) or NO_TIMINGS


def measure_drawn(name: str, model: Any, cases: Cases, weights: Recipe) -> Timings:
    return _if_installed(time_cases, name, model, cases, weights) or NO_TIMINGS


def measure_answers(source: str, dtype: torch.dtype, cases: Cases, speculation: Any) -> Rates | None:
    return _if_installed(time_answers, source, dtype, cases, speculation)


def _if_installed(run: Callable[..., T], *arguments: Any) -> T | None:
    """Under the interpreter that the variable names, or else this one if it has vLLM."""
    python = os.environ.get(VARIABLE) or (sys.executable if importlib.util.find_spec("vllm") else None)
    try:
        return None if python is None else run(python, *arguments)
    except ValueError as error:
        warnings.warn(str(error), stacklevel=1)
        return None


def time_cases(python: str, name: str, model: Any, cases: Cases, weights: Recipe | None = None) -> Timings:
    """On random weights of the model's shape: vLLM's own, or those of a recipe."""
    config, engine = _config(model)
    engine["load_format"] = "dummy"
    if getattr(model.config, "num_experts", 0):
        engine["kv_cache_memory_bytes"] = MOE_CACHE_BYTES
        engine["cudagraph_capture_sizes"] = MOE_CAPTURE_SIZES
    with tempfile.TemporaryDirectory() as path:
        (Path(path) / name).mkdir()
        (Path(path) / name / "config.json").write_text(json.dumps(config))
        version, timed = _run(python, Path(path) / name, model.dtype, engine, cases, weights)
    seconds = {label: median([elapsed for elapsed, _ in each]) for label, each in timed.items()}
    return Timings(version, seconds, {label: each[-1][1] for label, each in timed.items()})


def time_answers(python: str, source: str, dtype: torch.dtype, cases: Cases, speculation: Any) -> Rates:
    """On a real model, from a folder or the Hub's cache. Each case's first call also serves as a warm-up."""
    folder = Files(source).require("config.json").parent
    engine = {"speculative_config": speculation, "enable_prefix_caching": False}
    cases = {label: [calls[0], *calls] for label, calls in cases.items()}
    version, timed = _run(python, folder, dtype, engine, cases)

    def rate(calls: list[Any]) -> float:
        tokens = sum(len(answer) for _, answers in calls for answer in answers)
        return tokens / sum(seconds for seconds, _ in calls)

    return Rates(version, {label: rate(each[1:]) for label, each in timed.items()})


def _run(
    python: str,
    model: Path,
    dtype: torch.dtype,
    engine: dict[str, Any],
    cases: Cases,
    weights: Recipe | None = None,
) -> tuple[str, dict[str, list[Any]]]:
    """vLLM's version, and the seconds and answers of each call."""
    calls = [call for case in cases.values() for call in case]
    longest = max(len(p) + n for call in calls for p, n in zip(call.prompts, call.new_tokens, strict=True))
    engine = {
        "kv_cache_memory_bytes": CACHE_BYTES,
        **engine,
        "model": "model",  # a relative path, because it is part of the key of vLLM's compilation cache
        "dtype": str(dtype).removeprefix("torch."),
        "max_num_seqs": min(max(len(call.prompts) for call in calls), MAX_BATCH),
        "max_model_len": longest,
    }
    job = {
        "engine": engine,
        "weights": weights,
        "cases": {label: [call._asdict() for call in case] for label, case in cases.items()},
    }
    torch.cuda.empty_cache()
    with tempfile.TemporaryDirectory() as path:
        folder, command = Path(path), [python, "-P", str(Path(__file__).with_name("vllm_worker.py"))]
        (folder / "model").symlink_to(model.absolute())
        (folder / "calls.json").write_text(json.dumps(job))
        done = subprocess.run(command, cwd=folder, stdout=subprocess.PIPE, stderr=subprocess.STDOUT)
        if not (folder / "seconds.json").exists():
            raise ValueError(f"vLLM failed under {python}:\n{done.stdout.decode(errors='replace')[-2000:]}")
        result = json.loads((folder / "seconds.json").read_bytes())
    return result["version"], result["cases"]


def _config(model: Any) -> tuple[dict[str, Any], dict[str, Any]]:
    """The contents of config.json, and the engine's arguments that go with it."""
    config = model.config.to_dict()
    if config["model_type"] != "qwen3_5_text":
        return {**config, "architectures": [type(model).__name__]}, {}
    # vLLM has only the multimodal model. Its other prefill kernel would need FlashInfer.
    config["rope_parameters"] |= {"mrope_section": [11, 11, 10], "mrope_interleaved": True}
    wrapper = transformers.Qwen3_5Config(
        text_config=config,
        tie_word_embeddings=config["tie_word_embeddings"],
        architectures=["Qwen3_5ForConditionalGeneration"],
    )
    return wrapper.to_dict(), {"language_model_only": True, "gdn_prefill_backend": "triton"}
