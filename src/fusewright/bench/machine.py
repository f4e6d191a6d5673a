"""Versions, devices, and the path that would run."""

import contextlib
import json
import os
import platform
import subprocess
from importlib import metadata
from pathlib import Path
from typing import Any

import torch

import fusewright
from fusewright.runtime.backend import requested_backend, triton_unavailable_reason
from fusewright.runtime.devices import WEBGPU
from fusewright.webgpu import ComputeEngine, adapters


def describe(device: torch.device | ComputeEngine) -> dict[str, Any]:
    versions = {"fusewright": fusewright.__version__, "python": platform.python_version()}
    packages = ("torch", "triton", "transformers", "wgpu", "liger-kernel", "peft", "unsloth")
    versions |= {name: _version(name) for name in packages}
    devices = {"cpu": f"{platform.machine()}, {torch.get_num_threads()} threads"}
    for index in range(torch.cuda.device_count() if torch.cuda.is_available() else 0):
        gpu = torch.cuda.get_device_properties(index)
        devices[f"cuda:{index}"] = (
            f"{gpu.name}, compute capability {gpu.major}.{gpu.minor},"
            f" {gpu.multi_processor_count} multiprocessors, {gpu.total_memory / 2**30:.0f} GiB"
        )
    devices |= {f"{WEBGPU}:{index}": str(adapter) for index, adapter in enumerate(adapters())}
    if isinstance(device, ComputeEngine):
        limits, name = device.limits, f"{WEBGPU}:{adapters().index(device.adapter)}"
        subgroups = "with" if limits.subgroups else "without"
        path, reason = WEBGPU, f"{subgroups} subgroups, {limits.binding_bytes / 2**20:,.0f} MiB a binding"
    else:
        name, (path, reason) = str(device), _path_and_reason(device)
    chosen = {"device": name, "backend": requested_backend(), "path": path, "reason": reason}
    return {"versions": versions, "devices": devices, **chosen}


def commit() -> str | None:
    """`FUSEWRIGHT_COMMIT`, or else the checkout's last commit to `src`, or the one that pip installed."""
    if given := os.environ.get("FUSEWRIGHT_COMMIT"):
        return given
    root = Path(fusewright.__file__).parents[2]
    with contextlib.suppress(OSError, KeyError, subprocess.CalledProcessError, metadata.PackageNotFoundError):
        if (root / ".git").exists() and (root / "src" / "fusewright").is_dir():
            # Only the source counts, or storing or committing one part's results would outdate them.
            changes = _git(root, "status", "--porcelain", "src")
            return _git(root, "rev-list", "-1", "HEAD", "--", "src")[:12] + "-dirty" * bool(changes)
        origin = json.loads(metadata.distribution("fusewright").read_text("direct_url.json") or "{}")
        return origin["vcs_info"]["commit_id"][:12]
    return None


def _git(root: Path, *arguments: str) -> str:
    return subprocess.check_output(
        ["git", *arguments], cwd=root, stderr=subprocess.DEVNULL, text=True
    ).strip()


def _path_and_reason(device: torch.device) -> tuple[str, str]:
    requested = requested_backend()
    if requested == "reference":
        return "reference", "the reference backend was asked for"
    if requested == "auto" and device.type == "cpu":
        built = torch.version.cuda or torch.version.hip
        why = "PyTorch sees none" if built else "this build of PyTorch has no CUDA"
        return (
            "reference",
            "the CPU was asked for" if torch.cuda.is_available() else f"kernels need a CUDA GPU, and {why}",
        )
    if unavailable := triton_unavailable_reason(device):
        return "reference" if requested == "auto" else "none", f"Triton cannot run: {unavailable}"
    return "triton", "Triton works on this GPU" if device.type == "cuda" else "Triton's interpreter is on"


def _version(package: str) -> str:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return "not installed"
