"""Runs as a Markdown page: a summary, the tables by topic, and the runs that they come from."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

from fusewright.bench import sweep
from fusewright.bench.report import labels
from fusewright.bench.report.labels import Row, format_value, rival_name, rival_with_version, short_version
from fusewright.bench.report.summary import headlines
from fusewright.bench.report.verdict import Verdict, verdict
from fusewright.bench.results import Result
from fusewright.bench.stored import Run
from fusewright.ops import specs

# Guides link to these headings. Each has the names of its results, and a line that introduces them.
_DECODE, _OPS, _WEBGPU = "Beside transformers", "Ops", "WebGPU"
TOPICS: dict[str, tuple[tuple[str, ...], str]] = {
    "Generation": (
        ("batching",),
        "Qwen2.5-1.5B. By default a request has 128 prompt tokens and 256 new ones.",
    ),
    "Model families": (("models",), "*Error* is that of our log-probabilities, over transformers' own."),
    "Mixtures of experts": (("experts",), "*Spread* is how many different experts a layer runs in a step."),
    "Quantisation": (("quantized",), "*Greedy* is one request. *Decode only* leaves out its prefill."),
    "Speculation": (("speculation", "verification"), ""),
    _DECODE: ((), "transformers is no inference engine, so these rows have no speed-up."),
    "Serving": (("serve",), "Qwen2.5-1.5B, through streamed chat completions on loopback."),
    "Fine-tuning": (("training", "lora"), ""),
    "Capture": (("capture",), "Whole training steps, replayed as CUDA graphs by `fw.capture`."),
    "FFN": (("ffn",), ""),
    "Hyper-connections": (("hyper_connections", "mhc_pre", "mhc_post", "sinkhorn", "stream_mix"), ""),
    "Physics-informed networks": (("pinn", "fourier_derivatives", "fourier_features"), ""),
    "Attention": (("attention",), "*triton* forces our kernel, and *auto* may call cuDNN."),
    _OPS: ((), "Sizes are in the order of `--shape`."),
    "Sweep": ((sweep.NAME,), "Each op's worst timing against eager PyTorch, at sizes that nobody tuned for."),
    _WEBGPU: ((), "No other library is run on WebGPU."),
}
_LAYERS = ("FFN", "Hyper-connections", "Physics-informed networks", "Attention")  # which share a heading
_LEGEND = """\
In the tables, *loop* is a call's time in a Python loop, *device* its time in a CUDA graph, and *memory* its
peak. Each of those cells has our value, then the strongest rival's, then the speed-up. *Ceiling* is our share
of the roofline. A win has no speed-up if the strong rival did not run."""
_OP_NAMES = frozenset(specs())
_METERS = {"loop": "loop, µs", "device": "device, µs", "memory": "memory, MiB"}
_TEXT_COLUMNS = ("", "case", "unit", "note", "strongest rival", "hardware", "commit", "versions", "ceilings")

Cells = dict[str, str]  # of one line, by heading


def markdown(runs: Sequence[Run]) -> str:
    runs = [replace(run, results=sweep.summarize(run.results)) for run in runs]
    return "\n\n".join(filter(None, Page(runs).blocks()))


class Page:
    def __init__(self, runs: Sequence[Run]) -> None:
        self.rows = labels.rows(runs)
        # The parts of one whole benchmark count as one run.
        self.groups: dict[tuple[str, ...], list[Run]] = {}
        for run in runs:
            self.groups.setdefault(_identity(run), []).append(run)
        self.numbers = {identity: str(number) for number, identity in enumerate(self.groups, 1)}

    def blocks(self) -> Iterator[str]:
        yield "# Results"
        yield self._introduction()
        if summary := headlines(self.rows):
            yield "## Summary"
            yield _table([_headline(t, row, i) for t, rows in summary.items() for i, row in enumerate(rows)])
        yield _LEGEND
        found = set(map(_topic, self.rows))
        first_layer = next((topic for topic in _LAYERS if topic in found), None)
        for topic, (names, introduction) in TOPICS.items():
            if rows := [row for row in self.rows if _topic(row) == topic]:
                yield "## Layers" * (topic == first_layer)
                yield from (f"{'###' if topic in _LAYERS else '##'} {topic}", introduction)
                yield from self._tables(sorted(rows, key=lambda row: _rank(row, names)))
        yield "## Runs"
        yield _table([self._run_cells(parts) for parts in self.groups.values()])

    def _introduction(self) -> str:
        runs = [parts[0] for parts in self.groups.values()]
        verdicts = [verdict(row.result) for row in self.rows if row.result.name != sweep.NAME]
        losses, total = sum(v.is_loss for v in verdicts), sum(v.speedup is not None for v in verdicts)
        hardware = " and ".join(dict.fromkeys(run.hardware for run in runs))
        text = (
            f"Measured by [`fusewright bench`](benchmarks.md) on {hardware}."
            " Weights are random, except in speculation.\nEach speed-up is over the strongest rival."
            f" {losses} of the {total} outside the sweep are losses, marked **LOSS**."
        )
        caveats = []
        if len({run.commit for run in runs}) > 1:
            caveats.append(f"The rows come from {len(runs)} [runs](#runs) at several commits, not from one.")
        if shared := [self.numbers[_identity(run)] for run in runs if run.had_second_context]:
            caveats.append(f"Run{'s' * (len(shared) > 1)} {', '.join(shared)} had {labels.SECOND_CONTEXT}.")
        return "\n\n".join(filter(None, (text, "\n".join(caveats))))

    def _tables(self, rows: Sequence[Row]) -> Iterator[str]:
        """A call's loop time, device time and memory share a line, in a table of their own."""
        calls: dict[tuple[str, ...], dict[str, Row]] = {}
        plain: dict[bool, list[Row]] = {}
        for row in rows:
            case, _, meter = row.label.rpartition(", ")
            if _has_meters(row.result) and meter in _METERS:
                key = (row.result.name, case, row.result.note, *_identity(row.run))
                calls.setdefault(key, {})[meter] = row._replace(label=case)
            else:
                plain.setdefault(row.result.name == "verification", []).append(row)
        yield from (_table(self._plain_lines(each)) for each in plain.values())
        if calls:
            yield _table([self._call_cells(meters) for meters in calls.values()])

    def _plain_lines(self, rows: Sequence[Row]) -> list[Cells]:
        rivals = dict.fromkeys(
            (rival_name(row.result, name) for row in rows for name in row.result.rivals), ""
        )
        return [
            {"case": _title(row), **{name: str(count) for name, count in r.counts.items()}}
            | {"unit": r.unit, "Fusewright": format_value(r.ours), **rivals}
            | {rival_name(r, name): format_value(value) for name, value in r.rivals.items()}
            | {"speed-up": _marked(verdict(r)) if r.rivals else ""}
            | {"ceiling": _percent(r.share), "note": r.note}
            | self._source(row)
            for row in rows
            for r in [row.result]
        ]

    def _call_cells(self, meters: Mapping[str, Row]) -> Cells:
        row = meters.get("device") or next(iter(meters.values()))
        cells = {title: _versus(meters[m].result) if m in meters else "" for m, title in _METERS.items()}
        rest = {"ceiling": _percent(row.result.share), "note": row.result.note}
        return {"case": _title(row), **cells, **rest, **self._source(row)}

    def _source(self, row: Row) -> Cells:
        return {"run": self.numbers[_identity(row.run)]} if len(self.groups) > 1 else {}

    def _run_cells(self, parts: Sequence[Run]) -> Cells:
        run = parts[0]
        versions = dict.fromkeys(
            f"{k} {short_version(v)}" for part in parts for k, v in part.versions.items()
        )
        notes = ["second CUDA context"] * run.had_second_context
        notes += dict.fromkeys(str(part.machine["note"]) for part in parts if "note" in part.machine)
        return {
            "run": self.numbers[_identity(run)],
            "hardware": f"{run.hardware}{', WebGPU' * run.on_webgpu}; {run.machine['dtype']}",
            "commit": run.commit,
            "versions": ", ".join(versions),
            "ceilings": run.ceilings,
            "host overhead, µs an op": _span([part.overhead_microseconds for part in parts]),
            "note": "; ".join(notes),
        }


def _identity(run: Run) -> tuple[str, ...]:
    return run.title, run.commit, run.versions.get("torch", ""), str(run.had_second_context)


def _topic(row: Row) -> str:
    if row.run.on_webgpu:
        return _WEBGPU
    named = (topic for topic, (names, _) in TOPICS.items() if row.result.name in names)
    return next(named, _OPS if row.result.name in _OP_NAMES else _DECODE)


def _rank(row: Row, names: Sequence[str]) -> tuple[int, str]:
    """Ops are in alphabetical order, and anything else as its topic lists it or as it was stored."""
    name = row.result.name
    return names.index(name) if names else 0, name if _topic(row) == _OPS else ""


def _title(row: Row) -> str:
    """Ops and models go by their names. Other names are said by the heading."""
    name = row.result.name
    if name == "lora":
        return f"LoRA {row.label}"
    is_scenario = name not in _OP_NAMES and any(name in names for names, _ in TOPICS.values())
    return row.label if is_scenario else f"{name}, {row.label}"


def _has_meters(result: Result) -> bool:
    return result.unit in ("µs", "MiB") and result.name not in ("capture", sweep.NAME)


def _headline(topic: str, row: Row, index: int) -> Cells:
    result, judged = row.result, verdict(row.result)
    return {
        "": "" if index else f"**{topic}**",
        "case": row.label,
        "unit": result.unit,
        "Fusewright": format_value(result.ours),
        "rival": format_value(result.rivals.get(judged.rival or "")),
        "strongest rival": rival_with_version(row, judged.rival) if judged.rival else "none was run",
        "speed-up": _marked(judged),
    }


def _versus(result: Result) -> str:
    judged, ours = verdict(result), format_value(result.ours)
    if judged.rival is None:
        return f"{ours}, {judged}"
    theirs = f"{format_value(result.rivals[judged.rival])} {rival_name(result, judged.rival)}"
    return f"{ours} / {theirs}, {_marked(judged)}"


def _marked(judged: Verdict) -> str:
    return f"**{judged}**" if judged.is_loss else str(judged)


def _span(values: Sequence[float | None]) -> str:
    known = sorted(value for value in values if value is not None)
    return " to ".join(dict.fromkeys(map(format_value, known[:1] + known[-1:])))


def _percent(share: float | None) -> str:
    return "" if share is None else f"{share:.0%}"


def _table(lines: Sequence[Cells]) -> str:
    """Leaves out empty columns."""
    headings = [heading for heading in lines[0] if any(line.get(heading) for line in lines)]
    rule = ["---" if heading in (*_TEXT_COLUMNS, *_METERS.values()) else "--:" for heading in headings]
    body = ([line.get(heading, "").replace("|", r"\|") for heading in headings] for line in lines)
    return "\n".join(f"| {' | '.join(cells)} |" for cells in (headings, rule, *body))
