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
    timings = []
    try:
        for streams in (False, True) if case.rows == 1 else (False,):
            timings.append(time_case(program, file, case, f"CUDA{device.index}", streams))
    except (OSError, ValueError) as error:
        warnings.warn(f"a run of llama.cpp is left out: {error}", stacklevel=1)
    return max(timings, key=lambda timing: timing.rate, default=None)


def time_case(program: str, file: Path, case: Case, device: str, streams: bool = False) -> Timing:
    """A whole call. `device` is llama.cpp's name for it, so a build that lacks it fails and is not timed.

    `streams` lets it overlap the projections of a single row, which it does not by default.
    """
    options = {
        "--model": file,
        "--device": device,
        "--n-gpu-layers": 999,
        "--flash-attn": "on",
        "--ctx-size": 2 * case.rows * (case.prompt + case.new),
        "-npp": case.prompt,
        "-ntg": case.new - 1,  # the first token comes from the prompt's pass
        "-npl": ",".join([str(case.rows)] * (CALLS + 1)),  # it may exit before its logger prints the last
        "--output-format": "jsonl",
    }
    output = _run(
        program,
        *[str(word) for option in options.items() for word in option],
        GGML_CUDA_GRAPH_OPT=str(int(streams)),
    )
    seconds = [json.loads(line)["t"] for line in re.findall(r'\{"n_kv_max".*\}', output)[:CALLS]]
    if len(seconds) != CALLS:
        raise ValueError(f"{program} timed {len(seconds)} calls of {CALLS}:\n{output[-2000:]}")
    version = re.search("version: (.*)", _run(program, "--version"))
    return Timing(version[1] if version else "", case.rows * case.new / median(seconds))


def _run(*command: str, **variables: str) -> str:
    done = subprocess.run(
        command,
        env=os.environ | variables,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        errors="replace",
    )
    if done.returncode:
        raise ValueError(f"{command[0]} failed:\n{done.stdout[-2000:]}")
    return done.stdout
