"""Where `auto` falls back to PyTorch, because the sweep found a performance cliff there."""

from functools import partial

import pytest
import torch
from support import DEVICE
from torch.utils.checkpoint import checkpoint

import fusewright as fw
from fusewright.ops import specs
from fusewright.runtime.spec import Random

pytestmark = pytest.mark.gpu

SMALL = {
    "rms_norm": (333, 1280),
    "add_rms_norm": (19, 1280),
    "qkv_projection": (3, 128, 8208, 32),
    "linear_gelu": (19, 640, 8208),
    "swiglu_mlp": (19, 128, 512),
    "ffn": (19, 640, 1280),
}


def inputs(name, shape, training=True, dtype=torch.bfloat16):
    args = specs()[name].inputs(Random(dtype, DEVICE), *shape)
    return args, specs()[name].leaves(args) if training else []


def result(op, args):
    out = op(*args)
    return (out if isinstance(out, torch.Tensor) else torch.cat(out, -1)).float()


def launched(function, *args):
    from fusewright.runtime.launch import recorded_launches

    with recorded_launches() as names:
        function(*args)
    return names


@pytest.mark.parametrize(
    ("name", "shape", "training", "fused"),
    [
        *[(name, shape, True, True) for name, shape in SMALL.items()],
        *[(name, shape, False, True) for name, shape in SMALL.items()],
        ("rms_norm", (8192, 1024), True, True),
        ("add_rms_norm", (8192, 1024), True, True),
        ("swiglu_mlp", (8193, 128, 512), True, True),
        ("qkv_projection", (3, 128, 64, 32), True, True),
        ("linear_gelu", (8, 1000, 1000), False, True),
        ("gate_up_swiglu", (1, 128, 512), True, False),
        ("linear_gelu", (5003, 640, 2560), True, True),
        ("linear_gelu", (5003, 641, 2561), True, False),
        ("linear_gelu", (19, 641, 2561), True, True),
        ("linear_gelu", (333, 640, 2560), False, True),
        ("linear_gelu", (333, 641, 2560), False, False),
        ("linear_gelu", (333, 640, 2561), False, False),
        ("ffn", (1, 105, 425), True, True),
    ],
    ids=str,
)
def test_either_side_of_a_cliff_is_right(name, shape, training, fused):
    op, (args, _) = specs()[name].op, inputs(name, shape, training)
    assert bool(launched(op, *args)) == fused
    assert (comparison := fw.testing.compare(op, *args)), str(comparison)


@pytest.mark.parametrize(
    "options",
    [{}, {"reduction": "none", "label_smoothing": 0.1, "softcap": 5.0, "return_predictions": True}],
    ids=str,
)
@pytest.mark.parametrize(("tokens", "materialised"), [(200, True), (201, False)])
def test_the_lm_head_materialises_the_logits_of_few_tokens(tokens, materialised, options):
    dtype = torch.float32 if options else torch.bfloat16  # whose rounding would tie some predictions
    (x, weight, target), _ = inputs("linear_cross_entropy", (tokens, 200, 1001), dtype=dtype)
    target[3] = -100
    head = partial(fw.linear_cross_entropy, **options)
    assert ("cross_entropy_kernel" in launched(head, x, weight, target)) == materialised
    assert (comparison := fw.testing.compare(head, x, weight, target)), str(comparison)
    for count in (128, 129):  # with a frozen weight
        names = launched(head, x[:count], weight.detach(), target[:count])
        assert ("cross_entropy_kernel" in names) == (count == 128)
    with pytest.raises(ValueError, match="linear_cross_entropy: target must"):
        head(x, weight, target[1:])


@pytest.mark.parametrize("first", ["auto", "triton"])
@pytest.mark.parametrize("name", [*SMALL, "linear_cross_entropy"])
def test_both_runs_of_a_checkpoint_take_the_kernel(name, first):
    op, (args, leaves) = specs()[name].op, inputs(name, SMALL.get(name, (9, 64, 1001)))
    with fw.backend(first):
        out = checkpoint(lambda *args: result(op, args), *args, use_reentrant=False)
    assert launched(out.pow(3).sum().backward) and all(leaf.grad.any() for leaf in leaves)


@pytest.mark.parametrize("name", SMALL)
def test_a_small_call_has_second_derivatives(name):
    op, (args, leaves) = specs()[name].op, inputs(name, SMALL[name])

    def second():
        first = torch.autograd.grad(result(op, args).pow(3).sum(), leaves, create_graph=True)
        return torch.autograd.grad(first[0].float().square().sum(), leaves[0])[0].float()

    with fw.backend("reference"):
        want = second()
    assert (second() - want).norm() < 0.05 * want.norm()
