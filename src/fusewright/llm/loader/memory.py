"""Out-of-memory conditions, reported as a `MemoryError` that says what to do."""

import contextlib
import re
from collections.abc import Iterator, Mapping
from pathlib import Path

import torch

CGROUP_LIMIT = Path("/sys/fs/cgroup/memory.max")


def available(device: torch.device) -> int | None:
    """Bytes that can still be allocated on `device`, if the system reports it."""
    if device.type == "cuda":
        cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return torch.cuda.mem_get_info(device)[0] + cached
    if device.type == "cpu" and (report := Path("/proc/meminfo")).exists():
        sizes = re.findall(r"^(?:MemAvailable|SwapFree):\s+(\d+) kB", report.read_text(), re.MULTILINE)
        return sum(map(int, sizes)) * 1024 or None
    return None


def limit(device: torch.device) -> int | None:
    """`available`, but no more than a container may use. Inside one, the system reports its host's memory."""
    free = available(device)
    cap = CGROUP_LIMIT.read_text().strip() if device.type == "cpu" and CGROUP_LIMIT.exists() else "max"
    return free if free is None or cap == "max" else min(free, int(cap))


def require(size: int, device: torch.device, what: str, smaller: Mapping[str, int] | None = None) -> None:
    """Refuse at once what cannot fit. On a CPU the alternative is being killed without a message.

    `smaller` has the size under each of some arguments, and those that would fit are suggested.
    """
    if (free := limit(device)) is None or size <= free:
        return
    fitting = [f"{argument} ({_gib(n)})" for argument, n in (smaller or {}).items() if n <= free]
    advice = " or ".join(fitting) or "a smaller model, or a checkpoint with fewer bits a weight"
    raise MemoryError(
        f"too little memory on {device}: {what} need {_gib(size)} and {_gib(free)} are free; try {advice}"
    )


def _gib(size: int) -> str:
    return f"{size / 2**30:.2f} GiB"


@contextlib.contextmanager
def oom_as_memory_error(device: torch.device, doing: str) -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        if not isinstance(error, torch.OutOfMemoryError) and "DefaultCPUAllocator" not in str(error):
            raise
        raise MemoryError(
            f"too little memory on {device} while {doing}; try fewer or shorter prompts, a 16-bit dtype"
            " or a smaller model"
        ) from error
