"""The kernels of `ops/moe`: routing, grouping, and every weight format."""

import math

import pytest
import torch
import torch.nn.functional as F
from quantized_formats import FORMATS, random_weight
from support import DEVICE, DTYPES, GPU, assert_right, kernels, round_bfloat16_as_a_gpu_does

import fusewright as fw
from fusewright.ops import specs
from fusewright.ops.moe import reference
from fusewright.ops.moe.reference import Routing
from fusewright.runtime.spec import Random
from fusewright.testing import Difference

pytestmark = pytest.mark.kernels
gpu = pytest.mark.gpu

ONE_TOKEN = ["route_kernel", "expert_gate_up_kernel", "expert_down_kernel"]
BATCH = ["route_kernel", "grouped_gemm_kernel", "grouped_gemm_kernel", "combine_kernel"]

COMMON_FORMATS = ("Q3_K", "Q4_K", "Q6_K", "Q8_0", "IQ4_XS", "MXFP4", "awq", "fp8-block")


def inputs(*shape, dtype=torch.float32):
    return list(specs()["moe"].inputs(Random(dtype, DEVICE), *shape))


def run(x, router, stacks, routing, positions=None, repeats=1):
    """The result, and the workspace."""
    from fusewright.ops.moe.kernels import MoELaunches

    with kernels() as names:
        launches = MoELaunches(x, router, stacks, routing, position_stride=1)
        space = launches.new_workspace()
        for _ in range(repeats):
            launches.route(x, None, router, positions, space)
            launches.mix(x, None, router, stacks, None, out := torch.empty_like(x), space)
    assert names == (ONE_TOKEN if len(x) == 1 else BATCH) * repeats
    return out, space


def expected(x, router, stacks, routing, dtype):
    def matrix(weight):
        return (weight if isinstance(weight, torch.Tensor) else fw.dequantize(weight)).to(dtype)

    def mlp(rows, gate, up, down):
        return F.linear(F.silu(F.linear(rows, gate)) * F.linear(rows, up), down)

    def expert(index, rows):
        return mlp(
            rows, *[w[index * s.stride :][: s.out_features] for w, s in zip(whole, stacks, strict=True)]
        )

    whole, logits = [matrix(stack.weight) for stack in stacks], x.double() @ router.weight.double().T
    ids, weights = reference.route(logits, routing, router.selection_bias, router.expert_scales)
    out = reference.mix(x.to(dtype), ids, weights, expert)
    if router.shared_gate is not None:
        shared = mlp(x.to(dtype), *[matrix(stack.shared) for stack in stacks])
        out += shared * (x.double() @ router.shared_gate.double().T).sigmoid()
    return out.to(dtype)


def assert_as_expected(x, *layer, **options):
    out, _ = run(x, *layer, **options)
    difference = Difference.between("out", out, *(expected(x, *layer, d) for d in (x.dtype, torch.float64)))
    assert difference.ok, difference


def layer(rows, formats, dtype, sizes=(256, 256, 3), shared=False):
    """x, the router and the stacks. A format of None is dense."""
    from fusewright.ops.moe.weights import Router, Stack

    random, (hidden, inner, experts) = Random(dtype, DEVICE), sizes

    def weight(name, N, K, seed):
        return random.weight(N, K) if name is None else random_weight(name, N, K, DEVICE, seed)

    stacks = [
        Stack(weight(name, experts * N, K, i), N, N, None, weight(name, N, K, 3 + i) if shared else None)
        for i, (name, (N, K)) in enumerate(
            zip(formats, [(inner, hidden)] * 2 + [(hidden, inner)], strict=True)
        )
    ]
    router = Router(random.weight(experts, hidden), shared_gate=random.weight(1, hidden) if shared else None)
    return random(rows, hidden), router, stacks


@pytest.mark.parametrize("rows", [1, 5, 9], ids=["GEMV", "skinny", "tiled"])
@pytest.mark.parametrize(
    "name", [name if name == "Q4_K" else pytest.param(name, marks=gpu) for name in FORMATS]
)
def test_every_format(name, rows, pytestconfig):
    if name not in COMMON_FORMATS and not pytestconfig.getoption("exhaustive"):
        pytest.skip("compiles for long; needs --exhaustive")
    assert_as_expected(*layer(rows, [name] * 3, DTYPES[-1]), Routing(2))


@pytest.mark.parametrize("rows", [36, *[70, 260] * GPU])
@pytest.mark.parametrize("name", [None, "Q8_0"])
def test_whole_tiles_and_their_tails(name, rows):
    """The shared expert's last tile is a narrow one, and K ends within a step."""
    x, router, stacks = layer(rows, [name] * 3, DTYPES[-1], (160, 96, 3), shared=True)
    assert_as_expected(x, router, stacks, Routing(2))


def test_the_skinny_gemm_takes_an_expert_with_more_tokens_than_a_tile():
    x, router, stacks = layer(11, ["Q4_0"] * 3, DTYPES[-1], (32, 32, 6), shared=True)
    assert_as_expected(x, router._replace(weight=router.weight * 0), stacks, Routing(1))


@pytest.mark.parametrize("rows", [1, 3])
@pytest.mark.parametrize("dtype", DTYPES if GPU else DTYPES[:1], ids=str)
def test_formats_may_differ_and_the_shared_expert_is_one_more(rows, dtype):
    formats = ["Q8_0", None, "Q4_0"]
    assert_as_expected(*layer(rows, formats, dtype, (96, 40, 4), shared=True), Routing(2), repeats=2)


def test_one_token_in_bfloat16_takes_the_tensor_cores(monkeypatch):
    from fusewright.ops.quantized_linear.kernels import method

    if not GPU:
        round_bfloat16_as_a_gpu_does(monkeypatch)
    x, router, stacks = layer(1, ["Q4_0"] * 3, torch.bfloat16, (96, 64, 4), shared=True)
    assert method(x, [stacks[0].format]) == "mma_gemv"
    assert_as_expected(x, router, stacks, Routing(2))


@pytest.mark.parametrize("rows", [1, 6])
@pytest.mark.parametrize(
    "routing", [Routing(3, normalize=False, logit_scale=0.5), Routing(2, "sigmoid", scale=2.5)], ids=str
)
def test_routing_rules(rows, routing):
    x, router, stacks = layer(rows, [None] * 3, torch.float32, (24, 8, 70))
    random = Random(torch.float32, DEVICE, seed=1)
    bias = random(70, scale=0.3) if routing.scoring == "sigmoid" else None
    assert_as_expected(x, router._replace(selection_bias=bias, expert_scales=random(70)), stacks, routing)


@pytest.mark.parametrize("rows", [1, 40, *[300, 3000] * GPU])
def test_in_a_tie_the_first_experts_get_every_token_and_no_other_is_read(rows):
    x, w_router, *weights, top_k = inputs(rows, 64, 32, 6, 2, dtype=DTYPES[-1])
    for weight in weights:
        weight[2:] = math.nan
    assert_right(fw.moe, x, w_router.zero_(), *weights, top_k)


def test_a_row_of_nan_spoils_no_other():
    x, *others = inputs(5, 24, 16, 4, 2)
    x[3, 0] = math.nan
    with kernels(*BATCH, *ONE_TOKEN):
        assert fw.moe(x, *others).isnan().all(1).tolist() == [row == 3 for row in range(5)]
        assert fw.moe(x[3], *others).isnan().all()


def test_a_vacant_row_joins_no_expert():
    x, router, stacks = layer(4, [None] * 3, torch.float32, (24, 8, 9))
    out, space = run(x, router, stacks, Routing(2), torch.tensor([0, -1, 7, -1], device=DEVICE))
    torch.testing.assert_close(out[::2], expected(x[::2], router, stacks, Routing(2), x.dtype))
    assert space.products[:, 1::2].isnan().all() and not out[1::2].any()


@gpu
@pytest.mark.parametrize("rows", [1, 8, 200, 2048])
def test_at_a_real_size_every_run_gives_the_same_bits(rows):
    x, *others = inputs(rows, 2048, 768, 32, 4, dtype=torch.bfloat16)
    assert_right(fw.moe, x, *others)
    with kernels():
        first = fw.moe(x, *others)
        assert all(torch.equal(fw.moe(x, *others), first) for _ in range(50))


@gpu
@pytest.mark.parametrize("rows", [1, 50, 700])
def test_the_most_experts(rows):
    assert_right(fw.moe, *inputs(rows, 64, 16, 1024, 32))


@gpu
@pytest.mark.parametrize("rows", [1, 3])
def test_an_expert_beyond_32_bit_offsets(rows):
    x, w_router, *weights, _ = inputs(rows, 4096, 4096, 1, 1, dtype=torch.bfloat16)
    stacked = weights[0].new_zeros(130, 4096, 4096)
    stacked[-1] = weights[0][0]
    w_router = F.pad(x.sum(0, keepdim=True), (0, 0, 129, 0))
    with kernels():
        got = fw.moe(x, w_router, *[stacked] * 3, 1)
        assert torch.equal(got, fw.moe(x, w_router[-1:], *[stacked[-1:]] * 3, 1)) and got.any()


def test_gradients_are_the_references():
    args = inputs(3, 8, 6, 4, 2)
    assert_right(fw.moe, *[arg.requires_grad_() for arg in args[:5]], args[5])


@pytest.mark.parametrize(
    ("position", "value", "message"),
    [
        (5, 0, "top_k must be from 1 to 4"),
        (5, 5, "top_k"),
        (4, torch.ones(4, 6, 8), r"w_down .* \[4, 8, 6\]"),
    ],
)
def test_bad_arguments_are_named(position, value, message):
    args = inputs(3, 8, 6, 4, 2)
    args[position] = value.to(DEVICE) if isinstance(value, torch.Tensor) else value
    with pytest.raises(ValueError, match=message):
        fw.moe(*args)


@pytest.mark.kernels
def test_the_triton_backend_warns_of_more_experts_a_token_than_the_kernel_ranks():
    args = [
        torch.randn(shape, device=DEVICE) for shape in ((2, 8), (40, 8), (40, 4, 8), (40, 4, 8), (40, 8, 4))
    ]
    want = fw.moe(*args, top_k=33)
    with fw.backend("triton"), pytest.warns(match="a top_k up to 32"):
        torch.testing.assert_close(fw.moe(*args, top_k=33), want)
