"""vLLM as a baseline, in a process of its own."""

import importlib.util
import json
import os
import subprocess
import sys
import tempfile
import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
import transformers

from fusewright.bench.calls import Call, median
from fusewright.bench.decode import Bench
from fusewright.llm.backends.torch_runner import MAX_BATCH

VARIABLE = "FUSEWRIGHT_VLLM_PYTHON"
CACHE_BYTES = 24 * 2**30  # more than any case needs


class Timings(NamedTuple):
    version: str
    seconds: dict[str, float]  # by case

    def rivals(self, case: str) -> dict[str, float]:
        return {"vLLM": self.seconds[case]} if self.seconds else {}

    @property
    def note(self) -> str:
        return f"vLLM {self.version}" if self.seconds else ""


NO_TIMINGS = Timings("", {})


def measure(bench: Bench, cases: Mapping[str, Sequence[Call]]) -> Timings:
    """Under the interpreter that the variable names, or else this one if it has vLLM."""
    python = os.environ.get(VARIABLE) or (sys.executable if importlib.util.find_spec("vllm") else None)
    if python is None or not bench.baselines or bench.device.type != "cuda":
        return NO_TIMINGS
    try:
        return time_cases(python, bench.name, bench.model, cases)
    except ValueError as error:
        warnings.warn(str(error), stacklevel=1)
        return NO_TIMINGS


def time_cases(python: str, name: str, model: Any, cases: Mapping[str, Sequence[Call]]) -> Timings:
    """On vLLM's own random weights of the model's shape."""
    calls = [call for case in cases.values() for call in case]
    longest = max(len(p) + n for call in calls for p, n in zip(call.prompts, call.new_tokens, strict=True))
    config, engine = _config(model)
    engine |= {
        "model": name,  # a relative path, because it is part of the key of vLLM's compilation cache
        "dtype": str(model.dtype).removeprefix("torch."),
        "max_num_seqs": min(max(len(call.prompts) for call in calls), MAX_BATCH),
        "max_model_len": longest,
        "kv_cache_memory_bytes": CACHE_BYTES,
    }
    job = {
        "engine": engine,
        "cases": {label: [call._asdict() for call in case] for label, case in cases.items()},
    }
    torch.cuda.empty_cache()
    with tempfile.TemporaryDirectory() as path:
        folder, command = Path(path), [python, "-P", str(Path(__file__).with_name("vllm_worker.py"))]
        (folder / name).mkdir()
        (folder / name / "config.json").write_text(json.dumps(config))
        (folder / "calls.json").write_text(json.dumps(job))
        done = subprocess.run(command, cwd=folder, stdout=subprocess.PIPE, stderr=subprocess.STDOUT)
        if not (folder / "seconds.json").exists():
            raise ValueError(f"vLLM failed under {python}:\n{done.stdout.decode(errors='replace')[-2000:]}")
        result = json.loads((folder / "seconds.json").read_bytes())
    return Timings(result["version"], {label: median(each) for label, each in result["seconds"].items()})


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
