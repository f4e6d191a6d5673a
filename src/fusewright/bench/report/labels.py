"""Readable names for cases, rivals and values. A result's own `case` is its terse, stable key."""

import functools
import re
from collections.abc import Sequence
from typing import NamedTuple

from fusewright.bench.results import Result
from fusewright.bench.stored import Run
from fusewright.bench.webgpu.cases import methods
from fusewright.ops import specs

SECOND_CONTEXT = "a second CUDA context on the GPU, which makes our decode step about 3% quicker"

_SHAPE = r"\d+(?:×\d+)+"
_PHRASES = {
    r"(\d+)×(\d+) tokens": r"batch \1, seq_len \2",
    r"(\d+)×(\d+)×(\d+)→(\d+)": r"batch \1, seq_len \2, hidden_size \3, intermediate_size \4",
    r"(\d+) × (\d+)²": r"\1 matrices of \2 × \2",
    r"(after [\d,]+)$": r"\1 tokens",
    r"^pre and post": "mhc_pre and mhc_post",
    r"^(\d+ StreamMix)": r"\1 modules",
}
_RIVALS = {
    "eager": "PyTorch",
    "compiled": "torch.compile",
    "liger": "Liger",
    "unsloth": "Unsloth",
    "flash": "FlashAttention",
    "flex": "FlexAttention",
    "masked": "masked SDPA",
    "plain": "no speculation",
}
_PACKAGES = {"vLLM": "vllm", "llama.cpp": "llama.cpp", "liger": "liger-kernel", "unsloth": "unsloth"}


class Row(NamedTuple):
    run: Run
    result: Result
    label: str


def rows(runs: Sequence[Run]) -> list[Row]:
    return [Row(run, result, _label(result, run.on_webgpu)) for run in runs for result in run.results]


@functools.cache
def _dims(on_webgpu: bool) -> dict[str, tuple[str, ...]]:
    known = methods() if on_webgpu else specs() | {"hyper_connections": specs()["mhc_pre"]}
    return {name: entry.dims for name, entry in known.items()}


def _label(result: Result, on_webgpu: bool) -> str:
    """The case, without the result's name."""
    op, case = result.name, result.case
    if result.name == "sweep":
        op, _, rest = case.partition(" ")
        case = f"{op}, {rest}"
    for pattern, phrase in _PHRASES.items():
        case = re.sub(pattern, phrase, case)
    dims = _dims(on_webgpu).get(op, ())

    def labelled(shape: re.Match[str]) -> str:
        sizes = shape[0].split("×")
        return (
            ", ".join(map(" ".join, zip(dims, sizes, strict=True))) if len(sizes) == len(dims) else shape[0]
        )

    case = re.sub(_SHAPE, labelled, case, count=1)
    return re.sub(r"(?<![^ ])\d{4,}(?=,? |$)", lambda number: f"{int(number[0]):,}", case)


def rival_name(result: Result, rival: str) -> str:
    """Such as "Liger tuned". A generator's `eager` and `compiled` are those of transformers."""
    if result.unit == "tokens/s" and rival in ("eager", "compiled"):
        return f"transformers {rival}"
    first, space, rest = rival.partition(" ")
    return f"{_RIVALS.get(first, first)}{space}{rest}"


def rival_with_version(row: Row, rival: str) -> str:
    """A rival that has no package of its own is part of PyTorch."""
    name, package = rival_name(row.result, rival), _PACKAGES.get(rival.partition(" ")[0], "torch")
    if rival == "plain" or package not in row.run.versions:
        return name
    version = short_version(row.run.versions[package])
    if package == "torch" and "torch" not in name.lower():
        return f"{name}, PyTorch {version}"
    first, _, rest = name.partition(" ")
    return f"{first} {version}, {rest}" if rest else f"{first} {version}"


def short_version(version: str) -> str:
    """llama.cpp's is known by its commit."""
    return commit[1] if (commit := re.search(r"commit (\w+)", version)) else version


def format_value(value: float | None) -> str:
    return "" if value is None else f"{value:,.0f}" if value >= 100 else f"{value:.1f}"
