"""`fusewright serve` with streaming clients, beside vLLM's server and our library on the same weights."""

import functools
import json
import sys
import tempfile
import time
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
import transformers

from fusewright.bench import processes, serve_client, vllm_baseline
from fusewright.bench.decode import KERNEL_CACHES, Bench
from fusewright.bench.quantized import SMALL
from fusewright.bench.results import Job, Mismatch, Result
from fusewright.bench.serve_traffic import GREEDY, Timing, Traffic, time_rounds
from fusewright.bench.shapes import SHAPES
from fusewright.llm import LLM, load

NAME, MODEL, TOKENIZER = "serve", "qwen2.5-1.5b", "Qwen/Qwen2.5-1.5B-Instruct"
CPU_DIVISOR = 16

# From the model's folder, the flags that both servers know, and a folder for compiled kernels.
Server = Callable[[Path, Sequence[str], Path], AbstractContextManager[Callable[[], None]]]


def jobs(dtype: torch.dtype, device: torch.device, baselines: bool, tokenizer: str | None) -> list[Job]:
    """One job, since its cases share a server."""
    bench = ServeBench(dtype, device, baselines, tokenizer or TOKENIZER)
    return [Job(NAME, bench.run, bench.time_servers)]


@dataclass
class Served:
    ours: list[Timing]
    vllm: dict[str, float] = field(default_factory=dict)  # by case
    versions: dict[str, str] = field(default_factory=dict)


@dataclass
class ServeBench:
    """A CPU runs a tiny model, on a 16th as many clients and tokens."""

    dtype: torch.dtype
    device: torch.device
    baselines: bool
    tokenizer: str

    def time_servers(self) -> Served:
        with tempfile.TemporaryDirectory() as path:
            folder = Path(path)
            processes.call(ServeBench(self.dtype, self.device, False, self.tokenizer).save, folder)
            served = Served([timing for _, timing in self._time(self._our_server, folder)])
            if self.baselines and vllm_baseline.is_installed(self.device):
                try:
                    for port, timing in self._time(vllm_baseline.server, folder):
                        served.versions = served.versions or {"vllm": _version(port)}
                        served.vllm[timing.case] = timing.value
                except OSError as error:
                    warnings.warn(
                        f"vLLM's server is left out after {len(served.vllm)} cases: {error}", stacklevel=1
                    )
        return served

    def run(self, served: Served) -> Iterator[Result]:
        _ = self._bench.llm  # which is checked, so that a wrong generator's times are not reported
        llm = load(self._bench.model, device=self.device, tokenizer=self._traffic.tokenizer)
        for timing in served.ours:
            notes = [self._beside_library(llm, timing), timing.note]
            notes += [f"tokenizer {Path(self.tokenizer).name}"] * (self.tokenizer != TOKENIZER)
            notes += [f"a tiny model, and sizes divided by {CPU_DIVISOR}"] * (self.device.type != "cuda")
            rivals = {vllm_baseline.NAME: served.vllm[timing.case]} if timing.case in served.vllm else {}
            note = "; ".join(filter(None, notes))
            yield Result(
                NAME, timing.case, timing.unit, timing.value, rivals, note=note, versions=served.versions
            )

    def save(self, folder: Path) -> None:
        self._bench.model.save_pretrained(folder)
        self._traffic.tokenizer.save_pretrained(folder)

    def _time(self, server: Server, model: Path) -> Iterator[tuple[int, Timing]]:
        """Starts it twice, and times the requests against the second. Each timing comes with the port."""
        traffic = self._traffic
        with tempfile.TemporaryDirectory() as cache:
            for state in KERNEL_CACHES:
                port = serve_client.free_port()
                flags = ["--host", serve_client.HOST, "--port", str(port)]
                flags += ["--served-model-name", serve_client.MODEL_NAME]
                flags += ["--dtype", str(self.dtype).removeprefix("torch.")]
                start = time.perf_counter()
                with server(model, flags, Path(cache)) as check_alive:
                    serve_client.wait_until_healthy(port, check_alive)
                    traffic.first_answer(port)
                    case = f"from the command to the first answer, {state} kernel cache"
                    yield port, Timing(case, "s", time.perf_counter() - start)
                    if state == KERNEL_CACHES[-1]:
                        yield from ((port, timing) for timing in traffic.time(port))

    def _our_server(self, model: Path, flags: Sequence[str], cache: Path) -> Any:
        command = [
            sys.executable,
            "-m",
            "fusewright",
            "serve",
            str(model),
            "--device",
            str(self.device),
            *flags,
        ]
        command += ["--cache-gib", "1"]  # so that it is soon full, as in a server that has run a while
        command += ["--speculate", "none"]  # random weights loop, which would flatter lookup
        environment = {"TRITON_CACHE_DIR": str(cache), "FUSEWRIGHT_API_KEY": ""}
        return processes.background("the server", command, environment)

    def _beside_library(self, llm: LLM, timing: Timing) -> str:
        traffic = self._traffic
        if (rounds := traffic.streams.get(timing.case)) is None:
            return ""
        generate = functools.partial(llm.generate_batch, max_new_tokens=traffic.new_tokens, **GREEDY)
        seconds, completions = time_rounds(generate, rounds)
        if timing.text not in (None, completions[-1][0].text):
            raise Mismatch("the server's answer is not the library's")
        library = traffic.rate(rounds, seconds)
        return f"{timing.value / library:.0%} of the library's {library:,.0f}"

    @functools.cached_property
    def _traffic(self) -> Traffic:
        tokenizer = transformers.AutoTokenizer.from_pretrained(self.tokenizer)
        return Traffic(tokenizer, 1 if self.device.type == "cuda" else CPU_DIVISOR)

    @functools.cached_property
    def _bench(self) -> Bench:
        """Its weights are seeded, so they are the ones that another process saved for the servers."""
        shape, known = SHAPES[MODEL] if self.device.type == "cuda" else SMALL, len(self._traffic.tokenizer)
        shape = shape | {"vocab_size": max(shape["vocab_size"], known)}
        bench = Bench(MODEL, shape, self.dtype, self.device, baselines=False)
        # Or the model would choose tokens that have no text, and so cost a server nothing.
        bench.model.get_input_embeddings().weight.data[known:] = 0
        return bench


def _version(port: int) -> str:
    return json.loads(serve_client.get(port, "/version"))["version"]
