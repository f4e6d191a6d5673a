"""The memory that it takes to load a mixture of experts from safetensors and quantise it to 4 bits.

The checkpoint is a sparse file of zeros: it is read like any other, but needs no room on the disk.
"""

import json
import re
import struct
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

from fusewright.bench.results import Result
from fusewright.bench.shapes import MOE_SHAPES, initial_model
from fusewright.llm import load

MODEL = "qwen3.6-35b-a3b"


def run(name: str, device: torch.device) -> Iterator[Result]:
    """Both peaks are the whole process's, so this comes before any other model is loaded."""
    with tempfile.TemporaryDirectory() as folder:
        size = write_zeros(Path(folder), MOE_SHAPES[MODEL])
        _reset_peaks(device)
        loaded = load(folder, device=device, quantize="int4").weight_bytes
    peaks = {
        "GPU": (torch.cuda.max_memory_reserved(device), f"the weights take {loaded / 2**30:.1f}"),
        "host": (_peak_resident_bytes(), f"the checkpoint has {size / 2**30:.1f}"),
    }
    for where, (peak, note) in peaks.items():
        case = f"{MODEL}, loading as int4, {where} memory"
        yield Result(name, case, "GiB", peak / 2**30, note=note)


def write_zeros(folder: Path, settings: dict[str, Any]) -> int:
    """A bfloat16 checkpoint. It returns the bytes of its weights."""
    header, end = {}, 0
    for name, weight in initial_model(settings, torch.bfloat16, "meta").state_dict().items():
        start, end = end, end + weight.nbytes
        header[name] = {"dtype": "BF16", "shape": weight.shape, "data_offsets": [start, end]}
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    with (folder / "model.safetensors").open("wb") as file:
        file.write(struct.pack("<Q", len(text)) + text)
        file.truncate(file.tell() + end)
    (folder / "config.json").write_text(json.dumps(settings))
    return end


def _reset_peaks(device: torch.device) -> None:
    torch.cuda.init()
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats(device)
    Path("/proc/self/clear_refs").write_text("5")


def _peak_resident_bytes() -> int:
    return 1024 * int(re.findall(r"VmHWM:\s+(\d+) kB", Path("/proc/self/status").read_text())[0])
