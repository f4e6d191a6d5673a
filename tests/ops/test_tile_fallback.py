"""A kernel whose tile does not fit the GPU."""

import gc

import pytest
import torch
from support import DEVICE

import fusewright as fw
from fusewright.ops import specs
from fusewright.runtime import op
from fusewright.runtime.launch import Launch, recorded_launches
from fusewright.runtime.spec import Random

pytestmark = pytest.mark.kernels


def forget_plans():
    for each in gc.get_objects():
        if type(each) is op.Op:
            each._plans.clear(), each._too_large.clear()
            each._fast_path = each._slow_path


@pytest.fixture
def shrink_gpu(monkeypatch):
    """Once called, Triton refuses each kernel that has not run yet. `auto` takes kernels on a CPU too."""
    import triton

    class Refused:
        def __init__(self, kernel):
            self.fn = kernel.fn

        def __getitem__(self, grid):
            raise triton.OutOfResources(300_000, 100_000, "shared memory")

    def launch(self, tensors, through_triton=Launch.through_triton):
        self.kernel = Refused(self.kernel)
        return through_triton(self, tensors)

    monkeypatch.setattr(op, "uses_kernels", lambda *_: op.requested_backend() != "reference")
    specs(), gc.unfreeze(), forget_plans()
    yield lambda: monkeypatch.setattr(Launch, "through_triton", launch)
    forget_plans(), gc.freeze()


def case(name):
    spec = specs()[name]
    args = spec.inputs(Random(torch.float32, DEVICE), *spec.cases[2])
    leaves = spec.leaves(args)

    def run(before_backward=lambda: None):
        out = spec.op(*args, **spec.options)
        before_backward()
        return out, torch.autograd.grad(out.square().sum(), leaves)

    with fw.backend("reference"):
        return run, run()


@pytest.mark.parametrize("name", ["ffn", "rms_norm", "attention"])
@pytest.mark.parametrize("forward_fits", [False, True])
def test_auto_warns_once_and_falls_back(name, forward_fits, shrink_gpu, recwarn):
    run, want = case(name)
    if not forward_fits:
        shrink_gpu()
    torch.testing.assert_close(run(shrink_gpu), want, rtol=1e-4, atol=1e-4)
    warning = str(recwarn.pop(UserWarning).message)
    assert "needs 300000 of shared memory" in warning and ("'s backward" in warning) == forward_fits
    if not forward_fits:
        recwarn.clear()
        with recorded_launches() as names:
            torch.testing.assert_close(run(), want, rtol=1e-4, atol=1e-4)
        assert not names and not recwarn


@pytest.mark.parametrize("forward_fits", [False, True])
def test_the_triton_backend_names_the_kernel_and_the_limit(forward_fits, shrink_gpu):
    run, _ = case("rms_norm")
    if not forward_fits:
        shrink_gpu()
    with fw.backend("triton"), pytest.raises(RuntimeError, match=r"rms_norm\w+ needs .* has 100000"):
        run(shrink_gpu)
