"""A run of the benchmark, as `--json` stores it."""

import json
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any

from fusewright.bench.results import FORMAT, Result, printable


@dataclass(frozen=True)
class Run:
    machine: dict[str, Any]
    results: list[Result]

    @property
    def title(self) -> str:
        return f"{self.machine['devices'][self.machine['device']]}; {self.machine['dtype']}"

    @property
    def ceilings(self) -> str:
        flops = self.machine.get("flops")  # none on WebGPU
        matmul = "" if flops is None else f", matmul {flops / 1e12:,.2f} TFLOP/s"
        return f"Ceilings: copy {self.machine['bandwidth'] / 1e9:,.0f} GB/s{matmul}"

    @property
    def software(self) -> str:
        versions = self.machine["versions"].items()
        named = ", ".join(f"{name} {version}" for name, version in versions if version != "not installed")
        return f"{named}; commit {self.commit}"

    @property
    def commit(self) -> str:
        return self.machine.get("commit") or "unknown"


def read(path: Path) -> Run:
    """Accepts any encoding that a shell redirection produces: UTF-8 or UTF-16, with or without a BOM."""
    try:
        document = _printable(json.loads(path.read_bytes()))
        if document["format"] != FORMAT:
            raise ValueError(f"its format is {document['format']!r}, and this version reads {FORMAT}")
        names = [field.name for field in fields(Result)]
        results = [Result(**{name: row[name] for name in names}) for row in document["results"]]
        if not all(isinstance(text, str) for r in results for text in (r.name, r.case, r.unit, r.note)):
            raise TypeError("each result's name, case, unit and note must be text")
        run = Run(document["machine"], results)
        # Make a missing or non-numeric field fail here, and not halfway through the output.
        _ = (
            run.title,
            run.ceilings,
            run.software,
            [(r.ours + (r.share or 0), r.speedup, r.met) for r in results],
        )
    except (ValueError, KeyError, TypeError, AttributeError, ZeroDivisionError) as error:
        cause = f"it lacks {error}" if isinstance(error, KeyError) else error
        raise ValueError(f"{path} is not what `fusewright bench --json` writes: {cause}") from error
    return run


def _printable(value: Any) -> Any:
    """A file may come from anyone, and each of its strings may be shown."""
    if isinstance(value, dict):
        return {printable(key): _printable(item) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(_printable, value))
    return printable(value) if isinstance(value, str) else value
