"""Running benchmark jobs in this process."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch

from fusewright.bench import machine, processes, timing
from fusewright.bench.results import Job, Mismatch, Result
from fusewright.bench.stored import Run
from fusewright.bench.webgpu import speed
from fusewright.cli.errors import report
from fusewright.cli.selection import DTYPES, run_jobs
from fusewright.runtime import cuda_driver
from fusewright.webgpu import ComputeEngine


def is_cuda(device: Any) -> bool:
    return isinstance(device, torch.device) and device.type == "cuda"


def holds_context(device: Any) -> bool:
    return is_cuda(device) and cuda_driver.has_context(device)


@dataclass
class Session:
    device: Any  # a PyTorch device or a WebGPU engine
    dtype: str
    results: list[Result] = field(default_factory=list)
    has_failed: bool = False
    had_second_context: bool = False

    def measure(self, jobs: list[Job]) -> None:
        """All the other processes first, and only then this one. It empties `jobs`, to free their tensors."""
        if any(job.before for job in jobs):
            jobs[:] = run_jobs([Job(job.label, partial(self._prepare, job)) for job in jobs])
            if holds_context(self.device):
                self.had_second_context = True
                report(
                    "this process held a CUDA context while others ran, which can flatter decoding", "warning"
                )
        jobs[:] = [Job(job.label, partial(self._run, job)) for job in jobs]
        with (
            processes.gpu_to_ourselves(),
            torch.cuda.device(self.device.index if is_cuda(self.device) else -1),
        ):
            for result in run_jobs(jobs, announce=True):
                self.results.append(result)

    def run(self) -> Run:
        if isinstance(self.device, ComputeEngine):
            ceilings = {"bandwidth": speed.bandwidth(self.device)}
        else:
            roofline = timing.roofline(self.device, DTYPES[self.dtype])
            ceilings = {**vars(roofline), "op_overhead": timing.op_overhead(self.device)}
        facts = {**machine.describe(self.device), "commit": machine.commit(), "dtype": self.dtype, **ceilings}
        for result in self.results:
            facts["versions"] |= result.versions
        return Run(facts | {"second_context": self.had_second_context}, self.results)

    def _prepare(self, job: Job) -> Iterator[Job]:
        if job.before is None:
            yield job
            return
        report(f"{job.label}: running its other processes", "note")
        with self._reporting(job):
            yield Job(job.label, partial(job.run, job.before()))

    def _run(self, job: Job) -> Iterator[Result]:
        with self._reporting(job):
            yield from job.run()

    @contextlib.contextmanager
    def _reporting(self, job: Job) -> Iterator[None]:
        """A job that is wrong or does not fit is reported, and the others still run."""
        try:
            yield
        except (Mismatch, MemoryError, torch.OutOfMemoryError, ChildProcessError) as error:
            report(f"{job.label} is left out: {error}")
            self.has_failed = True
