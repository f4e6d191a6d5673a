"""Turning a device's name into a device that exists."""

import re
from typing import Any

import torch

from fusewright.runtime.checks import Checks

WEBGPU = "webgpu"  # no PyTorch device, so its users look for it before they call `find_device`


def find_device(check: Checks, device: Any = "auto") -> torch.device:
    name = str(device)
    if not re.fullmatch(r"auto|cpu|cuda(:\d+)?", name):
        check.fail("device", "be auto, cpu, cuda, cuda:N or webgpu", repr(device))
    if name == "cpu" or (name == "auto" and not torch.cuda.is_available()):
        return torch.device("cpu")
    index, count = name.partition(":")[2], torch.cuda.device_count() if torch.cuda.is_available() else 0
    if int(index or 0) >= count:
        check.fail("device", f"be one that PyTorch sees ({count} CUDA GPUs)", repr(name))
    return torch.device("cuda", int(index) if index else torch.cuda.current_device())
