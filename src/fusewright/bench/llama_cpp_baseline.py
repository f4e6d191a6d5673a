"""llama.cpp as a baseline, through its `llama-batched-bench`, which feeds random tokens and samples none."""

import json
import os
import re
import shutil
import subprocess
import warnings
from pathlib import Path
from typing import NamedTuple

import torch

from fusewright.bench.calls import median
from fusewright.bench.decode import Case

VARIABLE, PROGRAM = "FUSEWRIGHT_LLAMA_BATCHED_BENCH", "llama-batched-bench"
CALLS = 4  # the first is a warm-up


class Timing(NamedTuple):
    version: str
    rate: float  # tokens per second


def measure(file: Path, case: Case, device: torch.device) -> Timing | None:
    """With the program that the variable names, or else the one on the PATH."""
    program = os.environ.get(VARIABLE) or shutil.which(PROGRAM)
    if program is None or device.type != "cuda":
        return None
    try:
        return time_case(program, file, case, f"CUDA{device.index}")
    except (OSError, ValueError) as error:
        warnings.warn(f"llama.cpp is left out: {error}", stacklevel=1)
        return None


def time_case(program: str, file: Path, case: Case, device: str) -> Timing:
    """A whole call. `device` is llama.cpp's name for it, so a build that lacks it fails and is not timed."""
    options = {
        "--model": file,
        "--device": device,
        "--n-gpu-layers": 999,
        "--flash-attn": "on",
        "--ctx-size": 2 * case.rows * (case.prompt + case.new),
        "-npp": case.prompt,
        "-ntg": case.new - 1,  # the first token comes from the prompt's pass
        "-npl": ",".join([str(case.rows)] * CALLS),
        "--output-format": "jsonl",
    }
    output = _run(program, *[str(word) for option in options.items() for word in option])
    seconds = [json.loads(line)["t"] for line in re.findall(r'\{"n_kv_max".*\}', output)]
    if len(seconds) != CALLS:
        raise ValueError(f"{program} timed {len(seconds)} calls of {CALLS}:\n{output[-2000:]}")
    version = re.search("version: (.*)", _run(program, "--version"))
    return Timing(version[1] if version else "", case.rows * case.new / median(seconds))


def _run(*command: str) -> str:
    done = subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, errors="replace")
    if done.returncode:
        raise ValueError(f"{command[0]} failed:\n{done.stdout[-2000:]}")
    return done.stdout
