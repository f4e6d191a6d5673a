"""vLLM as a baseline, in a process of its own."""

import contextlib
import importlib.util
import json
import os
import sys
import tempfile
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
import transformers

from fusewright.bench import processes
from fusewright.bench.calls import NO_RIVAL, Call, Rival, median
from fusewright.bench.decode import Bench
from fusewright.bench.vllm_worker import JOB_FILE, RESULT_FILE, Recipe
from fusewright.llm.backends.torch_runner import MAX_BATCH
from fusewright.llm.loader.files import Files

NAME, VARIABLE = "vLLM", "FUSEWRIGHT_VLLM_PYTHON"
MODEL = "model"  # a relative path, because it is part of the key of vLLM's compilation cache
# vLLM's default graphs serve steps of up to 512 tokens, but under our `max_num_seqs` it would stop at 16.
MOE_CAPTURE_SIZES = [2**power for power in range(10)]

Cases = Mapping[str, Sequence[Call]]


def is_installed(device: torch.device) -> bool:
    return device.type == "cuda" and bool(os.environ.get(VARIABLE) or importlib.util.find_spec("vllm"))


def timer(bench: Bench, cases: Callable[[], Cases]) -> Callable[[], Rival] | None:
    """A job's `before`, if vLLM is wanted and installed."""
    is_wanted = bench.baselines and is_installed(bench.device)
    return (lambda: time_cases(bench.skeleton, cases())) if is_wanted else None


def time_cases(model: Any, cases: Cases, weights: Recipe | None = None) -> Rival:
    """On random weights of the model's shape: vLLM's own, or those of a recipe."""
    config, engine = _config(model)
    engine["load_format"] = "dummy"
    if getattr(model.config, "num_experts", 0):
        engine["cudagraph_capture_sizes"] = MOE_CAPTURE_SIZES
    with tempfile.TemporaryDirectory() as folder:
        (Path(folder) / "config.json").write_text(json.dumps(config))
        version, timed = _run(Path(folder), model.dtype, engine, cases, weights)
    seconds = {label: median([elapsed for elapsed, _ in each]) for label, each in timed.items()}
    answers = {label: each[-1][1] for label, each in timed.items()}
    return Rival(NAME, version, seconds, answers) if timed else NO_RIVAL


def time_answers(source: str, dtype: torch.dtype, cases: Cases, speculation: Any) -> Rival:
    """Seconds per token on a real model, whose answers vary in length. A case's first call also warms up."""
    folder = Files(source).require("config.json").parent
    engine = {"speculative_config": speculation, "enable_prefix_caching": False}
    version, timed = _run(
        folder, dtype, engine, {label: [calls[0], *calls] for label, calls in cases.items()}
    )

    def per_token(calls: list[Any]) -> float:
        tokens = sum(len(answer) for _, answers in calls for answer in answers)
        return sum(seconds for seconds, _ in calls) / tokens

    seconds = {label: per_token(each[1:]) for label, each in timed.items()}
    return Rival(NAME, version, seconds) if timed else NO_RIVAL


@contextlib.contextmanager
def server(model: Path, flags: Sequence[str], cache: Path) -> Iterator[Callable[[], None]]:
    """Its OpenAI-compatible server, as `processes.background` gives it. What it compiles goes in `cache`."""
    caches = ("VLLM_CACHE_ROOT", "TRITON_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR")
    environment = {name: str(cache / name.lower()) for name in caches}
    environment |= {"VLLM_API_KEY": "", "VLLM_HTTP_TIMEOUT_KEEP_ALIVE": "600"}
    job = {"server": ["--model", MODEL, "--enable-prompt-tokens-details", *flags]}
    with (
        _workspace(model, job) as folder,
        processes.background(NAME, _command(), environment, cwd=folder) as check_alive,
    ):
        yield check_alive


def _run(
    model: Path, dtype: torch.dtype, engine: dict[str, Any], cases: Cases, weights: Recipe | None = None
) -> tuple[str, dict[str, list[Any]]]:
    """vLLM's version, and the seconds and answers of each call. If it fails, it warns and there are none."""
    calls = [call for case in cases.values() for call in case]
    longest = max(len(p) + n for call in calls for p, n in zip(call.prompts, call.new_tokens, strict=True))
    engine = engine | {
        "model": MODEL,
        "dtype": str(dtype).removeprefix("torch."),
        "max_num_seqs": min(max(len(call.prompts) for call in calls), MAX_BATCH),
        "max_model_len": longest,
    }
    plain_cases = {label: [call._asdict() for call in case] for label, case in cases.items()}
    with _workspace(model, {"engine": engine, "weights": weights, "cases": plain_cases}) as folder:
        try:
            processes.run(NAME, _command(), cwd=folder)
        except OSError as error:
            if not (folder / RESULT_FILE).exists():  # or it failed only in shutting down
                warnings.warn(str(error), stacklevel=1)
                return "", {}
        result = json.loads((folder / RESULT_FILE).read_bytes())
    return result["version"], result["cases"]


def _command() -> processes.Command:
    return [os.environ.get(VARIABLE) or sys.executable, "-P", Path(__file__).with_name("vllm_worker.py")]


@contextlib.contextmanager
def _workspace(model: Path, job: dict[str, Any]) -> Iterator[Path]:
    with tempfile.TemporaryDirectory() as folder:
        (Path(folder) / MODEL).symlink_to(model.absolute())
        (Path(folder) / JOB_FILE).write_text(json.dumps(job))
        yield Path(folder)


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
