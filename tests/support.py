"""What the tests share."""

import contextlib
import os
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import torch

import fusewright as fw
from fusewright.bench.check import poisoned_outputs

GPU = torch.cuda.is_available()
DEVICE = torch.device("cuda", 0) if GPU else torch.device("cpu")
# The interpreter rounds bfloat16 wrongly, so that dtype is tested on a GPU only.
DTYPES = [torch.float32, torch.float16, *([torch.bfloat16] if GPU else [])]
ROOT = Path(__file__).parents[1]
KERNELS = {
    name
    for file in (ROOT / "src").rglob("*.py")
    for name in re.findall(r"def (\w+_kernel)\(", file.read_text("utf-8"))
}
# That no other GPU launches.
HOPPER_KERNELS = {
    "ffn_hopper_kernel",
    "ffn_split_weights_kernel",
    "mhc_project_collapse_kernel",
    "mhc_single_pass_backward_kernel",
}
IS_HOPPER = GPU and torch.cuda.get_device_capability() == (9, 0) and not torch.version.hip
SMOLLM = os.environ.get("FUSEWRIGHT_TEST_MODEL", "HuggingFaceTB/SmolLM2-135M-Instruct")


@contextlib.contextmanager
def kernels(*expected):
    """Force the kernels, poison fresh tensors, and fail unless the named kernels were launched."""
    from fusewright.runtime.launch import recorded_launches

    with fw.backend("triton"), poisoned_outputs(), recorded_launches() as names:
        yield names
    assert names, "no kernel ran"
    assert set(expected) <= set(names)


def assert_right(op, *args, **kwargs):
    with kernels():
        comparison = fw.testing.compare(op, *args, **kwargs)
    assert comparison, str(comparison)


def round_bfloat16_as_a_gpu_does(monkeypatch):
    """For kernels that only convert to and from bfloat16, this makes the interpreter exact."""
    from triton.runtime import interpreter

    def convert(bits, source, target, rounding):
        if target.is_bf16():
            return torch.tensor(np.asarray(bits).view(np.float32)).bfloat16().view(torch.uint16).numpy()
        return bits.astype(np.uint32) << 16 if source.is_bf16() else others(bits, source, target, rounding)

    others = interpreter._convert_float
    monkeypatch.setattr(interpreter, "_convert_float", convert)


def child_environment(**env):
    """For a process that imports this checkout, without the suite's own settings."""
    inherited = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    search = os.pathsep.join([str(ROOT / "src"), *filter(None, [os.environ.get("PYTHONPATH")])])
    return {**inherited, "PYTHONPATH": search, **env}


def python(*arguments, stdin=None, **env):
    env = child_environment(**env)
    return subprocess.run([sys.executable, *arguments], env=env, input=stdin, capture_output=True, text=True)
