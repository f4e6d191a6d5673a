"""Backend choice, imports, and whether `compare` can tell wrong from right."""

import gc
import threading
import weakref
from types import SimpleNamespace

import pytest
import torch
from support import DEVICE, python
from torch.utils.checkpoint import checkpoint

import fusewright as fw
from fusewright.runtime.backend import requested_backend
from fusewright.runtime.fast_path import specialize


def test_backend_nests_restores_and_stays_in_its_thread(monkeypatch):
    monkeypatch.setenv("FUSEWRIGHT_BACKEND", "reference")
    elsewhere = []
    with fw.backend("triton"):
        with pytest.raises(KeyError), fw.backend("auto"):
            assert requested_backend() == "auto"
            raise KeyError
        assert requested_backend() == "triton"
        thread = threading.Thread(target=lambda: elsewhere.append(requested_backend()))
        thread.start()
        thread.join()
    assert elsewhere == [requested_backend()] == ["reference"]


def test_an_unknown_backend_is_named(monkeypatch):
    with pytest.raises(ValueError, match="backend must be one of auto, triton, reference, got 'cuda'"):
        fw.backend("cuda").__enter__()
    monkeypatch.setenv("FUSEWRIGHT_BACKEND", "fast")
    with pytest.raises(ValueError, match="FUSEWRIGHT_BACKEND must"):
        fw.top_k(torch.ones(3), 1)


@pytest.mark.kernels
def test_only_the_chosen_path_runs():
    from fusewright.runtime.launch import recorded_launches

    launched = {}
    for name in ("triton", "reference", "auto"):
        with fw.backend(name), recorded_launches() as launched[name]:
            fw.top_k(torch.randn(9, device=DEVICE), 2)
    assert launched == {
        "triton": ["rank_kernel"],
        "reference": [],
        "auto": ["rank_kernel"] * (DEVICE.type == "cuda"),
    }


@pytest.mark.kernels
def test_triton_never_falls_back():
    done = python(
        "-c", "import torch, fusewright; fusewright.top_k(torch.ones(3), 1)", FUSEWRIGHT_BACKEND="triton"
    )
    assert (
        "top_k: the triton backend cannot run on cpu" in done.stderr and "TRITON_INTERPRET=1" in done.stderr
    )


@pytest.mark.kernels
def test_a_checkpoint_runs_again_on_the_backend_of_its_first_run():
    seen, x = [], torch.randn(3, 8, device=DEVICE, requires_grad=True)

    def layer(x):
        seen.append(requested_backend())
        with fw.backend("triton"):
            return fw.rms_norm(x)

    checkpoint(layer, x, use_reentrant=False).sum().backward()
    assert seen == ["auto", "auto"]


def test_import_is_quiet_and_light():
    done = python("-c", "import sys, fusewright; assert not {'triton', 'transformers'} & set(sys.modules)")
    assert (done.returncode, done.stdout, done.stderr) == (0, "", "")


def test_import_alone_registers_the_operators():
    done = python("-c", "import fusewright, torch; print(torch.ops.fusewright.rms_norm)")
    assert done.stdout == "fusewright.rms_norm\n", done.stderr


def test_generates_without_triton():
    script = """
import sys
sys.modules["triton"] = sys.modules["wgpu"] = None
import torch, fusewright as fw
from fusewright.bench.shapes import TINY, random_model
llm = fw.load(random_model(TINY["tiny-llama"], torch.float32, "cpu"))
print(llm.backend, len(llm.generate([1, 2], max_new_tokens=3).token_ids))
"""
    done = python("-c", script)
    assert done.stdout == "reference 3\n", done.stderr
    assert done.stderr.count("slower PyTorch reference path") == 1


def test_the_fast_path_guards_every_difference_that_a_plan_depends_on(monkeypatch):
    x = torch.ones(3, 3)
    _, guarded = specialize((x, None, 1), (x, None, 1), lambda *args: True, lambda *args: False)

    def passes(args):
        return guarded(*args)

    assert passes((x.clone(), None, 1))
    unlike = [x.T, x[:2], x[None], x.half(), x.to("meta"), x.clone().requires_grad_(), x.to_sparse(), None]
    assert not any(passes((other, None, 1)) for other in unlike)
    assert not any(passes(args) for args in [(x, x, 1), (x, None, True), (x, None, 1.0), (x, None, x)])
    assert not torch.func.vmap(lambda row: row * passes((row, None, 1)))(x[None]).any()
    states = [
        torch.no_grad(),
        torch.inference_mode(),
        torch.autocast("cpu"),
        fw.backend("reference"),
        torch.autograd.forward_ad.dual_level(),
    ]
    for state in states:
        with state:
            assert not passes((x, None, 1))
    with fw.backend("auto"):
        assert passes((x, None, 1))
    monkeypatch.setenv("FUSEWRIGHT_BACKEND", "reference")
    assert not passes((x, None, 1))


class WrongGradient(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x * 2)
    backward = staticmethod(lambda ctx, grad: grad * 2.001)


@pytest.mark.parametrize(
    "faulty",
    [
        lambda x: x * 2.0001,
        lambda x: (x * 2).index_fill(0, torch.tensor(3), torch.nan),
        lambda x: (x * 2)[None],
        lambda x: x.detach() * 2,
        WrongGradient.apply,
    ],
)
def test_compare_catches(faulty):
    def op(x):
        return x * 2 if requested_backend() == "reference" else faulty(x)

    x = torch.randn(9, requires_grad=True)
    assert fw.testing.compare(lambda x: x * 2, x)
    comparison = fw.testing.compare(op, x)
    assert not comparison and "MISMATCH" in str(comparison) and x.grad is None


@pytest.mark.parametrize("wrong", [{"temperature": 2.0}, {"top_k": None}])
def test_compare_catches_a_wrong_sampler(wrong, monkeypatch):
    def faulty(logits, **options):
        return fw.sample(logits, **{**options, **wrong})

    monkeypatch.setattr(fw.testing, "sample", faulty)
    assert not fw.testing.compare(faulty, torch.randn(4000, 30) * 2, top_k=20)


@pytest.mark.kernels
def test_a_direct_launch_keeps_its_compiled_kernel_alive():
    from fusewright.runtime.launch import direct

    class Compiled:
        function = packed_metadata = None
        run = SimpleNamespace(global_scratch_size=1)

    compiled, site = Compiled(), direct.CallSite("probe", (1, 1, 1), 0, [], {})
    alive, launch = weakref.ref(compiled), direct.bind(compiled, site, [torch.ones(4)], print, [])
    del compiled
    gc.collect()
    assert launch is not print and alive() is not None
    del launch
    gc.collect()
    assert alive() is None
    assert direct.bind(object(), site, [torch.ones(4)], print, []) is print  # as if Triton had changed


@pytest.mark.gpu
def test_a_launch_outlives_tritons_cache():
    """As when two threads compile one kernel, and the second replaces the first's entry."""
    from probes import copy_probe

    from fusewright.runtime.launch import Launch

    source, out = torch.randn(8, device=DEVICE), torch.zeros(2, 8, device=DEVICE)
    launch = Launch(copy_probe, (1,), DEVICE, read_from=0, write_from=0, write_step=8)
    alive = weakref.ref(launch.through_triton((source, out[0])))
    launch(source, out[0])
    copy_probe.device_caches.clear()
    gc.collect()
    launch(source, out[1])
    assert alive() is not None and torch.equal(out[1], source)
