"""`cross_entropy` and `linear_cross_entropy`, beyond what their specs test."""

import importlib

import pytest
import torch
import torch.nn.functional as F
from support import DEVICE, DTYPES, GPU, assert_right, kernels
from torch.utils._python_dispatch import TorchDispatchMode

import fusewright as fw
from fusewright.runtime.spec import Random

pytestmark = pytest.mark.kernels

TOKENS, HIDDEN_SIZE, VOCAB_SIZE = 300, 16, 37


@pytest.fixture(autouse=True)
def three_chunks(monkeypatch):
    package = "fusewright.ops.linear_cross_entropy"
    monkeypatch.setattr(importlib.import_module(f"{package}.kernels"), "MAX_CHUNK_BYTES", 0)
    monkeypatch.setattr(importlib.import_module(f"{package}.reference"), "MAX_CHUNK_LOGITS", 128 * VOCAB_SIZE)


def inputs(dtype=torch.float32, ignored=-100):
    random = Random(dtype, DEVICE)
    target = random.labels(TOKENS, VOCAB_SIZE)
    target[::3] = ignored
    floats = (
        random(2, TOKENS // 2, HIDDEN_SIZE, scale=2.0),
        random.weight(VOCAB_SIZE, HIDDEN_SIZE),
        random(VOCAB_SIZE),
    )
    return *[t.requires_grad_() for t in floats], target.view(2, -1)


def fused(x, weight, bias, target, **options):
    return fw.linear_cross_entropy(x, weight, target, linear_bias=bias, **options)


def unfused(x, weight, bias, target, **options):
    return fw.cross_entropy(F.linear(x, weight, bias), target, **options)


def by_pytorch(x, weight, bias, target, softcap=None, **options):
    logits = F.linear(x.double(), weight.double(), bias.double())
    logits = logits if softcap is None else softcap * (logits / softcap).tanh()
    return F.cross_entropy(logits.movedim(-1, 1), target, **options)


both = pytest.mark.parametrize("loss", [unfused, fused])


@both
@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
@pytest.mark.parametrize(
    "options", [{}, {"label_smoothing": 0.2, "softcap": 3.0, "ignore_index": 5}], ids=str
)
def test_every_option_means_what_it_does_in_pytorch(loss, reduction, options, path):
    args, results = inputs(ignored=options.get("ignore_index", -100)), []
    upstream = torch.randn(args[3].shape if reduction == "none" else (), device=DEVICE)
    for function in (loss, by_pytorch):
        out = function(*args, reduction=reduction, **options).float()
        results.append((out, *torch.autograd.grad(out, args[:3], upstream)))
    assert all((a - b).norm() < 2e-6 * b.norm() for a, b in zip(*results, strict=True))


@both
@pytest.mark.parametrize("dtype", DTYPES[1:], ids=str)
@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_16_bits_give_a_float32_loss(loss, dtype, reduction):
    assert loss(*inputs(dtype)).dtype == torch.float32
    assert_right(loss, *inputs(dtype), reduction=reduction, label_smoothing=0.1, softcap=30.0)


@both
@pytest.mark.parametrize("tokens", [0, 5])
def test_with_every_label_ignored_loss_and_gradients_are_zero(loss, tokens, path):
    x, weight, bias, target = inputs()
    out = loss(x[:, :tokens], weight, bias, torch.full_like(target[:, :tokens], -100))
    assert not any(t.any() for t in (out, *torch.autograd.grad(out, (x, weight, bias))))


@both
@pytest.mark.parametrize("label", [VOCAB_SIZE, -1, 2**32, -(2**62)])
def test_an_out_of_range_label_raises_or_gives_nan(loss, label, path, monkeypatch):
    x, weight, bias, target = inputs()
    target[1, 1] = label
    if not GPU:
        with pytest.raises(ValueError, match=f"target must hold labels from 0 to 36, or -100, got {label}"):
            loss(x, weight, bias, target)
        checks = importlib.import_module("fusewright.ops.cross_entropy.checks")
        monkeypatch.setattr(checks, "is_transformed", lambda: True)  # to reach what a GPU does
    losses, mean = loss(x, weight, bias, target, reduction="none"), loss(x, weight, bias, target)
    assert losses.isnan().nonzero().tolist() == [[1, 1]] and mean.isnan()
    assert torch.autograd.grad(mean, weight)[0].isnan().any()


@pytest.mark.parametrize("dtype", [torch.float32, *[torch.bfloat16] * GPU], ids=str)
@pytest.mark.parametrize("options", [{}, {"reduction": "none", "softcap": 80.0}], ids=str)
def test_a_large_vocabulary_takes_one_pass_however_unlikely_the_label(dtype, options):
    random = Random(dtype, DEVICE)
    x, weight, bias = random(6, 8), random.weight(20_001, 8), random(20_001)
    bias[[10, 9000, 9001, 19_000, 20_000]] += torch.tensor([40, 80, 79, 120, 118], device=DEVICE, dtype=dtype)
    target = torch.tensor([0, 10, 9001, 19_000, 20_000, -100], device=DEVICE)
    for shift in (bias, random(20_001)):
        with kernels("linear_cross_entropy_one_pass_kernel"):
            assert_right(fused, *[t.requires_grad_() for t in (x, weight, shift)], target, **options)


@pytest.mark.gpu
def test_one_pass_gives_nan_for_an_out_of_range_label():
    x, weight = (torch.randn(n, 8, device=DEVICE, requires_grad=True) for n in (3, 2000))
    with kernels("linear_cross_entropy_one_pass_kernel"):
        (loss := fw.linear_cross_entropy(x, weight, torch.tensor([1, 2000, -100], device=DEVICE))).backward()
    assert loss.isnan() and x.grad.isnan().all(1).tolist() == [False, True, False] and not x.grad[2].any()


@pytest.mark.parametrize("garbage", [torch.nan, torch.inf, -torch.inf, 3e38])
def test_masked_classes_huge_logits_and_garbage_in_ignored_rows(path, garbage):
    logits = torch.randn(4, 5000, device=DEVICE)
    logits[0, :4500], logits[1], logits[2, 7] = -torch.inf, logits[1] + 1e6, 1e30
    target, clean = torch.tensor([4999, 3, 7, -100], device=DEVICE), logits.clone().requires_grad_()
    logits[3] = garbage
    ours, theirs = fw.cross_entropy(logits.requires_grad_(), target), F.cross_entropy(clean, target)
    torch.testing.assert_close(
        (ours, torch.autograd.grad(ours, logits)), (theirs, torch.autograd.grad(theirs, clean))
    )


def test_a_confident_token_keeps_its_gradient():
    logits = torch.zeros(4, 32_000, device=DEVICE, dtype=DTYPES[-1])
    logits[:, 9], target = 17.25, torch.full((4,), 9, device=DEVICE)
    with kernels("cross_entropy_backward_kernel"):
        fw.cross_entropy(logits.requires_grad_(), target, reduction="sum").backward()
    assert logits.grad[0, 9].item() == pytest.approx(-31_999 / (31_999 + torch.e**17.25), rel=0.01)


@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_float16_gradients_do_not_underflow_before_the_loss_scale(reduction):
    random = Random(torch.float16, DEVICE)
    x, weight = (t.requires_grad_() for t in (random(4, 8, scale=0.01), random.weight(128_256, 8)))
    target = random.labels(4, 100)
    with kernels("linear_cross_entropy_kernel"):
        (fw.linear_cross_entropy(x, weight, target, reduction=reduction).mean() * 65_536).backward()
    exact = torch.autograd.grad(
        F.cross_entropy(F.linear(x.double(), weight_fp64 := weight.double()), target) * 65_536, weight_fp64
    )[0]
    assert (weight.grad - exact)[100:].norm() < 2e-3 * exact[100:].norm()  # of the non-label classes


def test_predictions_are_the_argmax_even_where_the_label_is_ignored(path):
    x, weight, bias, target = (arg.detach() for arg in inputs())
    weight[20], bias[20] = weight[3], bias[3]
    loss, predictions = fused(x, weight, bias, target.int(), return_predictions=True)
    assert torch.equal(predictions, F.linear(x, weight, bias).argmax(-1)) and (predictions == 3).any()
    torch.testing.assert_close(loss, fused(x, weight, bias, target))


class OpCounter(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.gemms, self.largest = 0, 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        self.gemms += function.__name__.startswith(("mm.", "addmm."))
        if isinstance(result, torch.Tensor) and result.is_floating_point():
            self.largest = max(self.largest, result.numel())
        return result


def test_only_the_needed_gemms_run():
    def gemms(x, weight, target):
        with kernels("linear_cross_entropy_kernel"), OpCounter() as counter:
            if (loss := fw.linear_cross_entropy(x, weight, target)).requires_grad:
                loss.backward()
        return counter.gemms

    x, weight, _, target = inputs()
    assert (gemms(x, weight, target), gemms(x, weight.detach(), target)) == (9, 6)
    with torch.no_grad():
        assert gemms(x, weight, target) == 3


def test_the_full_logits_are_never_materialised(path):
    saved, args = [], inputs()
    with OpCounter() as counter:
        with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t.numel()) or t, lambda t: t):
            loss = fused(*args)
        loss.backward()
    assert (
        max(counter.largest, sum(saved) - 2 * args[0].numel()) < 0.6 * TOKENS * VOCAB_SIZE
    )  # x, and its gradient


@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_compiled_on_the_reference_path(reduction):
    torch.compiler.reset()
    args, results = inputs(), []
    for run in (fused, torch.compile(fused, fullgraph=True, backend="aot_eager", dynamic=True)):
        with fw.backend("reference"):
            out = run(*args, reduction=reduction, label_smoothing=0.1, softcap=3.0)
            results.append((out, torch.autograd.grad(out.square().sum(), args[:3])))
    torch.testing.assert_close(*results, rtol=1e-4, atol=1e-3)


@pytest.mark.parametrize("shape", [(7,), (5, 7), (2, 7, 3)], ids=str)
def test_the_module_is_pytorchs(shape):
    logits = torch.randn(shape, device=DEVICE)
    target = logits.argmin(min(len(shape) - 1, 1))
    for options in ({"reduction": "none", "label_smoothing": 0.1}, {"weight": torch.rand(7, device=DEVICE)}):
        ours, theirs = fw.nn.CrossEntropyLoss(**options), torch.nn.CrossEntropyLoss(**options)
        with kernels("cross_entropy_kernel"):
            fw.nn.CrossEntropyLoss()(logits, target)
            for wanted in (target, logits.softmax(-1)):
                torch.testing.assert_close(ours(logits, wanted), theirs(logits, wanted))


def test_the_head_module_fuses_unless_its_linear_is_hooked():
    x, weight, bias, target = inputs()
    module = fw.nn.LinearCrossEntropyLoss(
        HIDDEN_SIZE, VOCAB_SIZE, bias=True, label_smoothing=0.1, device=DEVICE
    )
    module.load_state_dict({"linear.weight": weight, "linear.bias": bias})
    with kernels("linear_cross_entropy_kernel"):
        plain = module(x, target)
        module.linear.register_forward_hook(lambda layer, args, out: 2 * out)
        hooked = module(x, target)
    expected = [by_pytorch(x, k * weight, k * bias, target, label_smoothing=0.1).float() for k in (1, 2)]
    torch.testing.assert_close([plain, hooked], expected)


@both
@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda t: {"target": t.float()}, "target must hold int64 or int32 labels"),
        (lambda t: {"target": t.flatten()}, r"target must have shape \[2, 150\], as classes come last"),
        (lambda t: {"target": t.tolist()}, "target must be a tensor"),
        (lambda t: {"reduction": "avg"}, "reduction must be one of mean, sum, none"),
        (lambda t: {"label_smoothing": 1.5}, "label_smoothing must be from 0 to 1"),
        (lambda t: {"softcap": 0}, "softcap must"),
        (lambda t: {"ignore_index": None}, "ignore_index must be an integer"),
    ],
)
def test_bad_arguments_are_named(loss, change, message):
    *args, target = inputs()
    with pytest.raises((TypeError, ValueError), match=f"cross_entropy: {message}"):
        loss(*args, **{"target": target, **change(target)})


@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
@pytest.mark.parametrize("labelled", [0, 60, TOKENS])
def test_skipping_ignored_labels_changes_only_the_work(reduction, labelled, path):
    *leaves, target = inputs(ignored=5)
    target.view(-1)[labelled:] = 5
    options, found = {"ignore_index": 5, "reduction": reduction, "return_predictions": True}, []
    for skip_ignored in (True, False):
        with torch.profiler.profile(
            record_shapes=True, activities=[torch.profiler.ProfilerActivity.CPU]
        ) as run:
            loss, predictions = fused(*leaves, target, skip_ignored=skip_ignored, **options)
        rows = sum(
            event.input_shapes[1][0]
            for event in run.events()
            if event.name == "aten::addmm" and event.input_shapes[0] == [VOCAB_SIZE]
        )
        found.append((rows, predictions, (loss, *torch.autograd.grad(loss.square().sum(), leaves))))
    (rows, predictions, got), (all_rows, all_predictions, want) = found
    for a, b in zip(got, want, strict=True):
        assert a.shape == b.shape and (a - b).norm() <= 1e-5 * b.norm()
    assert torch.equal(predictions, all_predictions.masked_fill(target == 5, 5))
    assert (rows, all_rows) == ((target != 5).sum(), TOKENS)


def test_skip_ignored_checks_its_arguments_and_compiles():
    x, weight, bias, target = inputs()
    with pytest.raises(ValueError, match="target must have shape"):
        fused(x, weight, bias, target[:1], skip_ignored=True)
    torch.compiler.reset()
    compiled, options = (
        torch.compile(fused, fullgraph=True, backend="aot_eager"),
        {"skip_ignored": True, "return_predictions": True},
    )
    torch.testing.assert_close(
        compiled(x, weight, bias, target, **options), fused(x, weight, bias, target, **options)
    )


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize(
    ("tokens", "classes", "softcap"),
    [
        (TOKENS, VOCAB_SIZE, None),
        (3, 9001, 2.0),
        (0, 5, None),
        pytest.param(300, 151_936, None, marks=pytest.mark.gpu),
    ],
)
def test_token_statistics_of_a_frozen_head(tokens, classes, softcap, dtype):
    from fusewright.ops.linear_cross_entropy.statistics import token_statistics

    random = Random(dtype, DEVICE)
    x, weight = random(tokens, HIDDEN_SIZE, scale=2.0), random.weight(classes, HIDDEN_SIZE)
    target = torch.randint(classes, (tokens,), device=DEVICE)
    with kernels("token_statistics_kernel") if tokens else fw.backend("triton"):
        got, without_grad = (token_statistics(x, weight, target, softcap, grad) for grad in (True, False))
    torch.testing.assert_close(without_grad, (*got[:4], None))
    logits = F.linear(x := x.double().requires_grad_(), weight.double())
    logits = logits if softcap is None else softcap * torch.tanh(logits / softcap)
    log_probs = -F.cross_entropy(logits, target, reduction="none")
    entropy = -(logits.softmax(-1) * logits.log_softmax(-1)).sum(-1)
    tolerance = max(2 * torch.finfo(dtype).eps, 1e-4)
    for ours, exact in (
        (got.log_probs, log_probs),
        (got.entropy, entropy),
        (got.mean_logits + 1, logits.mean(-1) + 1),
        (logits.gather(1, got.predictions[:, None])[:, 0], logits.amax(-1)),
        (got.grad_x, *torch.autograd.grad(log_probs.sum(), x)),
    ):
        assert ours.shape == exact.shape and (ours - exact).norm() <= tolerance * exact.norm()
