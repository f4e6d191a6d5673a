"""What the tests share."""

import contextlib
import os
import re
import subprocess
import sys
from pathlib import Path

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


def python(*arguments, stdin=None, **env):
    """Run a fresh interpreter on this checkout, without the suite's own settings."""
    inherited = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    search = os.pathsep.join([str(ROOT / "src"), *filter(None, [os.environ.get("PYTHONPATH")])])
    env = {**inherited, "PYTHONPATH": search, **env}
    return subprocess.run([sys.executable, *arguments], env=env, input=stdin, capture_output=True, text=True)
