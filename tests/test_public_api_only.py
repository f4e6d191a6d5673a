"""Fusewright without the private interfaces of PyTorch and Triton."""

import re

import pytest
from support import GPU, ROOT, python

PACKAGE = ROOT / "src" / "fusewright"
PRIVATE_TORCH = r"torch(\.\w+)*\._(?!_)|forward_ad\._|Tensor\._(?!_)"
PRIVATE_TORCH += r"|_backward_hooks|_forward_hooks|\._parameters\b(?!\()|\._modules"
PRIVATE_TRITON = r"triton\.(runtime|backends|compiler)"

SCRIPT = """
import torch, fusewright as fw
from fusewright.bench.check import poisoned_outputs
from fusewright.bench.shapes import TINY, random_model
from fusewright.ops import specs
from fusewright.runtime import compat
from fusewright.runtime.launch import direct, recorded_launches
from fusewright.runtime.spec import Random

device = "cuda" if torch.cuda.is_available() else "cpu"
assert not direct.SUPPORTED and compat.tensor_guard(torch.ones(1)) is None
assert compat.CPU_FLASH_ATTENTION is None

def check(function, *args, **options):
    assert (comparison := fw.testing.compare(function, *args, **options)), str(comparison)

for name in ("rms_norm", "ffn", "attention", "linear_cross_entropy", "mhc_pre", "fourier_features"):
    spec = specs()[name]
    spec.leaves(args := spec.inputs(Random(torch.float32, device), *spec.cases[0]))
    check(spec.op, *args, **spec.options)
    with fw.backend("triton"), poisoned_outputs(), recorded_launches() as names:
        check(spec.op, *args, **spec.options)
    assert names, name

x, weight = torch.randn(3, 8, device=device), torch.randn(8, device=device, requires_grad=True)
norm, exact = lambda x: fw.rms_norm(x, weight), lambda x: torch.nn.functional.rms_norm(x, (8,), weight, 1e-6)
torch.testing.assert_close(*[torch.func.vmap(torch.func.jacrev(f))(x) for f in (norm, exact)])
with torch.autograd.forward_ad.dual_level():
    assert compat.is_transformed()
assert torch.func.vmap(lambda row: row * compat.is_transformed())(x).all() and not compat.is_transformed()
torch.testing.assert_close(torch.compile(norm, fullgraph=True, backend="aot_eager")(x), exact(x))

block = fw.nn.FusedFFN(8, 16).to(device)
with torch.autocast(device, dtype=torch.bfloat16):
    assert compat.is_autocasting()
    block(x).sum().backward()
before = block.fc1.weight.clone()
fw.optim.AdamW(block.parameters()).step()
assert not torch.equal(before, block.fc1.weight)

model = random_model(TINY["tiny-llama"], torch.float32, device)
ids = torch.tensor([[1, 2, 3]], device=device)
expected, loss = model(ids).logits[0, -1].argmax().item(), model(ids, labels=ids).loss
with fw.backend("triton"):
    assert fw.load(model, device=device).generate([1, 2, 3], max_new_tokens=1).token_ids == [expected]
fw.patch(model)
torch.testing.assert_close(model(ids, labels=ids).loss, loss)
"""


def test_private_interfaces_have_one_home_each():
    for file in PACKAGE.rglob("*.py"):
        name, text = file.relative_to(PACKAGE).as_posix(), file.read_text("utf-8")
        assert name == "runtime/compat.py" or not re.search(PRIVATE_TORCH, text), name
        assert name.startswith("runtime/launch/") or not re.search(PRIVATE_TRITON, text), name


@pytest.mark.kernels
def test_everything_works_with_all_of_them_off():
    done = python("-c", SCRIPT, FUSEWRIGHT_PUBLIC_API_ONLY="1", **{} if GPU else {"TRITON_INTERPRET": "1"})
    assert done.returncode == 0, done.stderr[-4000:]


def test_import_survives_an_upstream_rename():
    script = """
import torch
del torch._C._is_any_autocast_enabled, torch._C._dynamo.guards.TensorGuards
del torch._C._will_engine_execute_node
import fusewright as fw
print(fw.rms_norm(torch.ones(2), eps=0.0).tolist())
"""
    done = python("-c", script)
    assert done.stdout == "[1.0, 1.0]\n", done.stderr
