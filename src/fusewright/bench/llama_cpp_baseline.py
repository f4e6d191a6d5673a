"""llama.cpp as a baseline, through its `llama-batched-bench`, which feeds random tokens and samples none."""

import json
import os
import re
import shutil
import warnings
from collections.abc import Callable, Sequence
from pathlib import Path

import torch

from fusewright.bench import gguf_files, processes
from fusewright.bench.calls import CALLS, NO_RIVAL, Case, Rival, median

NAME, VARIABLE, PROGRAM = "llama.cpp", "FUSEWRIGHT_LLAMA_BATCHED_BENCH", "llama-batched-bench"


def is_installed(device: torch.device) -> bool:
    return device.type == "cuda" and bool(_program())


def _program() -> str:
    return os.environ.get(VARIABLE) or shutil.which(PROGRAM) or ""


def time_cases(write: Callable[[Path], None], cases: Sequence[Case], device: torch.device) -> Rival:
    """On the GGUF file that `write` makes."""
    seconds: dict[str, float] = {}
    with gguf_files.temporary(write) as file:
        for case in cases:
            for streams in (False, True) if case.rows == 1 else (False,):
                try:
                    elapsed = time_case(_program(), file, case, f"CUDA{device.index}", streams)
                    seconds[case.label] = min(elapsed, seconds.get(case.label, elapsed))
                except OSError as error:
                    warnings.warn(f"a run of {NAME} is left out: {error}", stacklevel=1)
    return Rival(NAME, version(_program()), seconds) if seconds else NO_RIVAL


def time_case(program: str, file: Path, case: Case, device: str, streams: bool = False) -> float:
    """The seconds of a whole call. `device` is llama.cpp's name for it, so a build that lacks it fails.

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
    words = [str(word) for option in options.items() for word in option]
    output = processes.run(PROGRAM, [program, *words], {"GGML_CUDA_GRAPH_OPT": str(int(streams))})
    seconds = [json.loads(line)["t"] for line in re.findall(r'\{"n_kv_max".*\}', output)[:CALLS]]
    if len(seconds) != CALLS:
        raise ChildProcessError(f"{program} timed {len(seconds)} calls of {CALLS}:\n{output[-2000:]}")
    return median(seconds)


def version(program: str) -> str:
    found = re.search("version: (.*)", processes.run(PROGRAM, [program, "--version"]))
    return found[1] if found else "unknown"
