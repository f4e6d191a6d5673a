"""`qkv_projection` and `gate_up_swiglu`: gradients, autocast and errors."""

import itertools

import pytest
import torch
from support import DEVICE, DTYPES, assert_right, kernels

import fusewright as fw
from fusewright.ops import specs
from fusewright.runtime.spec import Random

pytestmark = pytest.mark.kernels

QKV, GATE_UP = specs()["qkv_projection"], specs()["gate_up_swiglu"]
both = pytest.mark.parametrize("spec", [QKV, GATE_UP], ids=lambda spec: spec.name)


def inputs(spec, rows=3, hidden_size=40, dtype=torch.float32):
    return list(spec.inputs(Random(dtype, DEVICE), rows, hidden_size, *(24, 8)[: len(spec.dims) - 2]))


def outputs(result):
    return result if isinstance(result, tuple) else (result,)


@pytest.mark.parametrize("present", [(False, False, False), (True, False, True), (False, True, False)])
def test_any_bias_may_be_missing(present):
    args = inputs(QKV)
    assert_right(
        QKV.op, *args[:4], *[bias if keep else None for bias, keep in zip(args[4:], present, strict=True)]
    )


@both
@pytest.mark.parametrize("hidden_size", [1, 15, 16_384, 16_385, 32_769])  # the GEMV ends at 16,384
def test_one_row_of_any_hidden_size(spec, hidden_size):
    assert_right(spec.op, *inputs(spec, rows=1, hidden_size=hidden_size))


@both
def test_every_combination_of_frozen_inputs(spec):
    args = inputs(spec)
    for wanted in itertools.product([False, True], repeat=3):
        assert_right(spec.op, *[arg.requires_grad_(wanted[i % 3]) for i, arg in enumerate(args)])


@pytest.mark.parametrize("frozen", [(), (0,), (1, 2, 3), (2, 4, 6)], ids=str)
def test_small_skinny_projections_take_one_backward_launch_each(frozen):
    args = [arg.requires_grad_(i not in frozen) for i, arg in enumerate(inputs(QKV, dtype=torch.float16))]
    assert_right(QKV.op, *args)
    with kernels() as names:
        torch.cat(QKV.op(*args[:5], None, args[6]), 1).sum().backward()
    assert names == ["qkv_projection_kernel", *["linear_gradients_kernel"] * 3]


@both
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_no_graph_is_built_when_none_is_wanted(spec, mode):
    args = [arg.requires_grad_() for arg in inputs(spec)]
    with kernels(f"{spec.name}_kernel"), mode():
        assert not any(out.requires_grad for out in outputs(spec.op(*args)))


@both
def test_an_expanded_gradient_of_one_output_and_its_second_derivative(spec):
    def penalty(*args):
        leaves = [arg if arg.requires_grad else arg.requires_grad_() for arg in args]
        return torch.autograd.grad(outputs(spec.op(*leaves))[-1].sum(), leaves[0], create_graph=True)[
            0
        ].square()

    assert_right(penalty, *[arg.requires_grad_() for arg in inputs(spec)])


@both
def test_the_incoming_gradient_is_left_alone(spec):
    args = [arg.requires_grad_() for arg in inputs(spec)]
    with kernels():
        out = outputs(spec.op(*args))[0]
    upstream = torch.randn_like(out)
    saved = upstream.clone()
    out.backward(upstream)
    assert torch.equal(upstream, saved)


@both
@pytest.mark.parametrize("dtype", DTYPES[1:], ids=str)
def test_autocast_lowers_the_matmul_and_not_the_gradients(spec, dtype):
    def lowered(*args):
        with torch.autocast(DEVICE.type, dtype=dtype):
            return spec.op(*args)

    args = [arg.requires_grad_() for arg in inputs(spec)]
    with kernels():
        out = outputs(lowered(*args))[0]
    out.sum().backward()
    assert (out.dtype, args[1].grad.dtype) == (dtype, torch.float32)
    assert_right(lowered, *args)


@both
def test_torch_func_takes_the_reference_and_is_never_silently_unfused(spec):
    x, *weights = inputs(spec)
    mapped = torch.func.vmap(lambda row: spec.op(row, *weights))
    torch.testing.assert_close(mapped(x), spec.eager(x, *weights))
    with fw.backend("triton"), pytest.raises(TypeError, match=r"torch\.func"):
        mapped(x)


@pytest.mark.parametrize(
    ("spec", "index", "change", "error", "message"),
    [
        (
            QKV,
            2,
            lambda w: w[:, :-1],
            ValueError,
            r"qkv_projection: wk must have shape \[out_features, 40\], got \[8, 39\]",
        ),
        (QKV, 6, lambda b: b[None], ValueError, r"bv must have shape \[8\], got \[1, 8\]"),
        (
            QKV,
            1,
            lambda w: w.half(),
            TypeError,
            "wq must have the input's dtype, torch.float32, got torch.float16",
        ),
        (QKV, 3, lambda w: w.to("meta"), ValueError, "wv must be on the input's device, .*, got meta"),
        (
            GATE_UP,
            2,
            lambda w: w[:-1],
            ValueError,
            r"gate_up_swiglu: w_up must have shape \[24, 40\], got \[23, 40\]",
        ),
        (GATE_UP, 1, lambda w: w.to_sparse(), TypeError, "w_gate must be a dense tensor"),
    ],
)
def test_bad_arguments_are_named_even_after_good_ones(spec, index, change, error, message, path):
    args = inputs(spec)
    spec.op(*args)
    args[index] = change(args[index])
    with pytest.raises(error, match=message):
        spec.op(*args)


@pytest.mark.parametrize("shape", [(8960, 1536), (14_336, 4096), (5463, 1537), (3, 5)], ids=str)
@pytest.mark.parametrize("skip_bytes", [0, 7_000_000])
def test_the_l2_prefetch_stays_within_the_weight(shape, skip_bytes):
    from fusewright.ops.common.prefetch import L2Prefetch

    weight = torch.empty(shape, dtype=torch.bfloat16, device="meta")
    offset, num_chunks, stride, size = L2Prefetch.of(weight, skip_bytes, 5_000_000)
    assert bool(num_chunks) == (weight.nbytes > 2**24) and num_chunks * size <= 5_000_000
    assert not num_chunks or (size <= stride and offset + (num_chunks - 1) * stride + size <= weight.nbytes)


@pytest.mark.gpu
@both
@pytest.mark.parametrize(("rows", "fused"), [(1, True), (16, True), (17, False)])
def test_auto_leaves_many_rows_to_cublas(spec, rows, fused):
    from fusewright.runtime.launch import recorded_launches

    args = inputs(spec, rows, dtype=torch.bfloat16)
    with recorded_launches() as names:
        spec.op(*args)
    assert names == [f"{spec.name}_kernel"] * fused


@pytest.mark.gpu
@both
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("rows", [1, 8, 40, 300, 4500])
def test_real_sizes(spec, rows, dtype):
    assert_right(spec.op, *spec.inputs(Random(dtype, DEVICE), rows, *spec.workloads[0].shape[1:]))
