"""Out-of-memory conditions, reported as a `MemoryError` that says what to do."""

import contextlib
import re
from collections.abc import Iterator
from pathlib import Path

import torch


def available(device: torch.device) -> int | None:
    """Bytes that can still be allocated on `device`, if the system reports it."""
    if device.type == "cuda":
        cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return torch.cuda.mem_get_info(device)[0] + cached
    if device.type == "cpu" and (report := Path("/proc/meminfo")).exists():
        sizes = re.findall(r"^(?:MemAvailable|SwapFree):\s+(\d+) kB", report.read_text(), re.MULTILINE)
        return sum(map(int, sizes)) * 1024 or None
    return None


def require(size: int, device: torch.device, what: str) -> None:
    """Refuse at once what cannot fit. On a CPU the alternative is being killed without a message."""
    free = available(device)
    if free is not None and size > free:
        raise MemoryError(
            f"too little memory on {device}: {what} need {size / 2**30:.2f} GiB and {free / 2**30:.2f} GiB"
            " are free; try a 16-bit dtype, quantised weights or a smaller model"
        )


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
