"""Runs of the benchmark in files.

Format 1, which `--json` prints, is one JSON document for one run. Format 2, which `--save` keeps, is JSON
Lines: a line for a run, and then a line for each of its results.
"""

import json
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from functools import partial
from pathlib import Path
from typing import Any

from fusewright.bench.results import Result, printable
from fusewright.runtime.devices import WEBGPU

_FORMAT_1_FIELDS = ("name", "case", "unit", "ours", "rivals", "share", "note")
_dumps = partial(json.dumps, ensure_ascii=False)


@dataclass(frozen=True)
class Run:
    machine: dict[str, Any]
    results: list[Result]
    part: str = ""

    @property
    def title(self) -> str:
        return f"{self.machine['devices'][self.machine['device']]}; {self.machine['dtype']}"

    @property
    def hardware(self) -> str:
        return self.machine["devices"][self.machine["device"]].partition(",")[0]

    @property
    def on_webgpu(self) -> bool:
        return self.machine["device"].startswith(WEBGPU)

    @property
    def ceilings(self) -> str:
        flops = self.machine.get("flops")  # none on WebGPU
        matmul = "" if flops is None else f", matmul {flops / 1e12:,.2f} TFLOP/s"
        return f"copy {self.machine['bandwidth'] / 1e9:,.0f} GB/s{matmul}"

    @property
    def overhead_microseconds(self) -> float | None:
        """None on WebGPU, and in older files."""
        return self.machine["op_overhead"] * 1e6 if "op_overhead" in self.machine else None

    @property
    def versions(self) -> dict[str, str]:
        return {name: str(v) for name, v in self.machine["versions"].items() if v != "not installed"}

    @property
    def commit(self) -> str:
        return str(self.machine.get("commit") or "unknown")

    @property
    def had_second_context(self) -> bool:
        return bool(self.machine.get("second_context"))

    @property
    def rivals(self) -> set[str]:
        return {name for result in self.results for name in result.rivals}


def document(run: Run) -> str:
    """Format 1. Its readers require `target` and `met`, though nothing has a target."""
    rows = [
        {name: getattr(r, name) for name in _FORMAT_1_FIELDS}
        | {"speedup": r.speedup, "target": None, "met": None}
        for r in run.results
    ]
    lines = ",\n".join(map(json.dumps, rows))
    return f'{{"format": 1, "machine": {json.dumps(run.machine)}, "results": [\n{lines}\n]}}'


def write(path: Path, runs: Sequence[Run]) -> None:
    """Format 2. An interruption leaves the old file or the new one, whole."""
    lines = []
    for run in runs:
        lines.append(_dumps({"format": 2, "part": run.part, "machine": run.machine}))
        for row in map(asdict, run.results):
            lines.append(
                _dumps({k: v for k, v in row.items() if k != "versions" and v not in (None, "", {})})
            )
    draft = path.with_name(f"{path.name}.tmp")
    draft.write_text("".join(f"{line}\n" for line in lines), "utf-8", newline="\n")
    draft.replace(path)


def read(path: Path) -> list[Run]:
    """Either format, in any encoding that a shell redirection gives: UTF-8 or UTF-16, with a BOM or none."""
    try:
        text = (data := path.read_bytes()).decode(json.detect_encoding(data)).strip()
        version = json.JSONDecoder().raw_decode(text)[0]["format"]
        if version not in (1, 2):
            raise ValueError(f"its format is {version!r}, and this version reads 1 and 2")
        runs = [_read_document(text)] if version == 1 else _read_lines(text)
        for run in runs:
            _validate(run)
    except (ValueError, KeyError, TypeError, AttributeError, ZeroDivisionError) as error:
        cause = f"it lacks {error}" if isinstance(error, KeyError) else error
        raise ValueError(f"{path} is not what `fusewright bench` writes: {cause}") from error
    return runs


def _read_document(text: str) -> Run:
    content = _printable(json.loads(text))
    results = [Result(**{name: row[name] for name in _FORMAT_1_FIELDS}) for row in content["results"]]
    return Run(content["machine"], results)


def _read_lines(text: str) -> list[Run]:
    runs: list[Run] = []
    for number, line in enumerate(text.split("\n"), 1):
        try:
            if "format" in (row := _printable(json.loads(line))):
                runs.append(Run(row["machine"], [], str(row["part"])))
            else:
                runs[-1].results.append(Result(**row))
        except (ValueError, TypeError) as error:
            raise ValueError(f"line {number}: {getattr(error, 'msg', error)}") from error
    return runs


def _validate(run: Run) -> None:
    """So that a missing or non-numeric field fails here, and not halfway through the output."""
    if not all(isinstance(text, str) for r in run.results for text in (r.name, r.case, r.unit, r.note)):
        raise TypeError("each result's name, case, unit and note must be text")
    _ = run.title, run.hardware, run.on_webgpu, run.ceilings, run.overhead_microseconds, run.versions
    _ = [(r.ours + (r.share or 0), r.speedup, sum(r.counts.values())) for r in run.results]


def _printable(value: Any) -> Any:
    """A file may come from anyone, and each of its strings may be shown."""
    if isinstance(value, dict):
        return {printable(key): _printable(item) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(_printable, value))
    return printable(value) if isinstance(value, str) else value
