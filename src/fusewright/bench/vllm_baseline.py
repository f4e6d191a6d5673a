"""vLLM as a baseline, in a process of its own."""

import importlib.util
import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch

VARIABLE = "FUSEWRIGHT_VLLM_PYTHON"


class Call(NamedTuple):
    """One greedy call on a batch of prompts."""

    prompts: list[list[int]]
    new_tokens: list[int]  # for each prompt
    logprobs: int | None = None


def interpreter() -> str | None:
    """The one that the variable names, or else this one if it has vLLM."""
    return os.environ.get(VARIABLE) or (sys.executable if importlib.util.find_spec("vllm") else None)


def time_calls(
    python: str, model: Any, calls: Sequence[Call], *, max_batch: int, cache_bytes: int
) -> tuple[str, list[float]]:
    """vLLM's version, and the seconds of each call, on its own random weights of the model's shape."""
    longest = max(len(p) + n for call in calls for p, n in zip(call.prompts, call.new_tokens, strict=True))
    engine = {
        "dtype": str(model.dtype).removeprefix("torch."),
        "max_num_seqs": max_batch,
        "max_model_len": longest,
        "kv_cache_memory_bytes": cache_bytes,
    }
    torch.cuda.empty_cache()
    with tempfile.TemporaryDirectory() as name:
        folder, config = Path(name), {**model.config.to_dict(), "architectures": [type(model).__name__]}
        (folder / "config.json").write_text(json.dumps(config))
        (folder / "calls.json").write_text(
            json.dumps({"engine": engine, "calls": [c._asdict() for c in calls]})
        )
        worker = str(Path(__file__).with_name("vllm_worker.py"))
        done = subprocess.run([python, "-P", worker, name], stdout=subprocess.PIPE, stderr=subprocess.STDOUT)
        if not (folder / "seconds.json").exists():
            raise ValueError(f"vLLM failed under {python}:\n{done.stdout.decode(errors='replace')[-2000:]}")
        result = json.loads((folder / "seconds.json").read_bytes())
    return result["version"], result["seconds"]
