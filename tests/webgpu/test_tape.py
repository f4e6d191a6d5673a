"""The tape against PyTorch's autograd, and what it refuses."""

import contextlib
import functools
import itertools
import math
import threading

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import fusewright as fw
from fusewright.bench.webgpu.cases import methods
from fusewright.runtime.spec import Random

pytestmark = pytest.mark.webgpu

METHODS = methods()
slow = functools.partial(pytest.param, marks=pytest.mark.slow)


class Torch:
    """The engine's methods in PyTorch, so that one function of `e` describes a graph for both."""

    def __getattr__(self, name):
        return METHODS[name].reference

    def zeros(self, shape):
        return torch.zeros(shape, dtype=torch.float64)

    def tensor(self, data):
        return torch.tensor(data)

    def matmul(self, a, b, transpose_a=False, transpose_b=False):
        return (a.mT if transpose_a else a) @ (b.mT if transpose_b else b)

    def copy(self, src, dst, offset=0):
        dst.view(-1)[offset : offset + src.numel()] = src.reshape(-1)


def randn(*shapes):
    return [torch.randn(shape) for shape in shapes]


def assert_matches_autograd(engine, graph, args, wanted=None, reference=None):
    """Differentiates a random weighting of all the graph's results, by the `wanted` arguments."""
    floats = [i for i, x in enumerate(args) if torch.is_tensor(x) and x.is_floating_point()]
    wanted = floats if wanted is None else [floats[i] for i in wanted]
    exact = [x.double().requires_grad_() if i in floats else x for i, x in enumerate(args)]
    ours = [engine.tensor(x) if torch.is_tensor(x) else x for x in args]

    def results(graph, e, args):
        return list(y) if isinstance(y := graph(e, *args), tuple) else [y]

    outputs = results(reference or graph, Torch(), exact)
    factors = randn(*[y.shape for y in outputs])
    total = sum((y * factor).sum() for y, factor in zip(outputs, factors, strict=True))
    with engine.tape([ours[i] for i in wanted]) as tape:
        loss = 0.0
        for y, factor in zip(results(graph, engine, ours), factors, strict=True):
            loss = engine.add(loss, engine.sum(engine.mul(y, engine.tensor(factor))))
    assert loss.item() == pytest.approx(total.item(), rel=1e-4, abs=1e-4)
    grads = tape.backward(loss)
    for got, want in zip(grads, torch.autograd.grad(total, [exact[i] for i in wanted]), strict=True):
        torch.testing.assert_close(torch.tensor(got.numpy()), want.float(), rtol=1e-4, atol=1e-4)
    assert len({tensor.storage for tensor in (*grads, *[ours[i] for i in wanted])}) == 2 * len(wanted)


@pytest.mark.slow
@pytest.mark.parametrize("name", [name for name, method in METHODS.items() if method.gradients])
def test_every_method_with_a_backward_pass(baseline, name):
    """By all its inputs, and by each one alone."""
    method = METHODS[name]
    args = method.inputs(Random(torch.float32, "cpu"), *method.shapes[1])
    count = min(method.gradients, sum(torch.is_tensor(x) and x.is_floating_point() for x in args))
    for wanted in {tuple(range(count)), *[(i,) for i in range(count)]}:
        assert_matches_autograd(
            baseline, lambda e, *xs: getattr(e, name)(*xs, **method.options), args, wanted
        )


def tied_weights(e, table):
    ids = e.tensor([[1, 4, 1], [0, 2, 4]])
    return e.cross_entropy(e.matmul(e.tanh(e.embedding(ids, table)), table, transpose_b=True), ids)


def diamond(e, x):
    y = e.gelu(x, approximate="tanh")
    return e.sub(e.mul(y, y), e.add(e.mul(2.0, y), x)), y


def concatenation(e, a, b):
    out = e.zeros(11)
    e.copy(a, out)
    e.copy(b, out, 4)  # over the end of a
    return out


GRAPHS = {
    "views": (lambda e, x: e.mul(x.permute(2, 0, -2).reshape(6, 4), x.reshape(6, -1)), (2, 3, 4)),
    "broadcasts": (lambda e, a, b, c: e.sub(e.mul(a, b), c), (3, 1, 5), (4, 1), ()),
    "both operands get the gradient unchanged": (lambda e, a, b: e.add(a, b), (3,), (3,)),
    "no call": (lambda e, x: x, (3,)),
    "diamond": (diamond, (2, 3)),
    "tied weights": (tied_weights, (5, 4)),
    "one tensor as both operands": (lambda e, x: e.matmul(x, x, transpose_a=True), (3, 4)),
    "one result of two": (lambda e, x, r, w: e.add_rms_norm(x, r, w)[0], (2, 4), (2, 4), (4,)),
    "the residual alone": (lambda e, x: e.add_rms_norm(x, x)[1], (2, 4)),
    "a projection of a vector": (lambda e, *xs: e.linear_gelu(*xs, approximate="tanh"), (4,), (3, 4), (3,)),
    "sums": (lambda e, x: (e.sum(x, (0, -1)), e.sum(x, 1, True), e.sum(x, 2), e.sum(x)), (2, 3, 1, 5)),
    "concatenation": (concatenation, (2, 3), (5,)),
}


@pytest.mark.parametrize("name", GRAPHS)
def test_graphs(engine, name):
    graph, *shapes = GRAPHS[name]
    assert_matches_autograd(engine, graph, randn(*shapes))


def test_writes_in_place_that_no_backward_pass_minds(engine):
    def graph(e, x, y):
        h = e.mul(x, y)
        e.add(h, x, out=h)
        e.mul(h.reshape(-1), 3.0, out=h.reshape(-1))
        scratch = e.tanh(x)
        e.add(e.zeros(x.shape), 1.0, out=scratch)  # now a constant
        return e.mul(e.relu(h, out=h), scratch)

    args = randn((3, 4), (3, 4))
    assert_matches_autograd(engine, graph, args, reference=lambda _, x, y: F.relu(3 * (x * y + x)))


@pytest.mark.slow
def test_attention_with_dropout_keeps_its_seed_and_runs_forward_once(baseline):
    """The result is linear in v, so its sum equals v · grad_v only if both passes drop the same keys."""
    q, v = map(baseline.tensor, randn((1, 1, 9, 6), (1, 1, 9, 6)))
    with baseline.watched() as names, baseline.tape(v) as tape:
        grad = tape.backward(loss := baseline.sum(baseline.attention(q, q, v, dropout_p=0.5)))
    assert names.count("attention") == 1
    assert (grad.numpy() * v.numpy()).sum() == pytest.approx(loss.item(), abs=1e-4)


@pytest.mark.slow
def test_constants_get_no_gradient_and_may_be_split():
    engine = fw.webgpu.ComputeEngine(baseline=True)
    engine.limits = engine.limits._replace(binding_bytes=1024)
    with engine.watched() as names:
        assert_matches_autograd(engine, lambda e, *xs: e.linear_gelu(*xs), randn((2, 8), (40, 8)), [0])
    assert names.count("matmul") == 2  # the input's gradient, from each part


def test_arrangements_of_parameters_and_the_gradient_of_the_loss(engine):
    w, unused = engine.tensor([[1.0, 2], [3, 4]], "bfloat16"), engine.zeros(1)
    view = w.reshape(4)
    with engine.tape({"w": w, "view": view, "unused": unused}) as tape:
        with tape.paused():
            constant = engine.mul(view, 10.0)
        engine.top_k(engine.grad_norm(w).reshape(1), 1)  # the loss does not pass through these
        y = engine.mul(view, constant)
    grads = tape.backward(y, engine.tensor([1.0, 0, 0, 2]), allow_unused=True)
    assert grads["w"].numpy().tolist() == [[10, 0], [0, 80]] and grads["w"].dtype == "float32"
    assert grads["view"].numpy().tolist() == [10, 0, 0, 80] and grads["unused"] is None
    with engine.tape(w) as tape:
        assert tape.backward(w, 0.5).numpy().tolist() == [[0.5] * 2] * 2


def test_a_recorded_step_follows_its_inputs_and_weights(engine):
    def loss_of(e, x, w):
        return e.sum(e.tanh(e.mul(x, w)))

    theirs = torch.randn(4, requires_grad=True)
    x, w, optimizer = engine.zeros((3, 4)), engine.tensor(theirs), torch.optim.SGD([theirs], 0.1)
    with engine.record() as step, engine.tape(w) as tape:
        engine.sgd_update(w, grad := tape.backward(loss_of(engine, x, w)), 0.1)
    for batch in torch.randn(5, 3, 4):
        engine.write(x, batch)
        step()
        optimizer.zero_grad()
        loss_of(Torch(), batch, theirs).backward()
        optimizer.step()
        np.testing.assert_allclose(grad, theirs.grad, atol=1e-5)
    np.testing.assert_allclose(w, theirs.detach(), atol=1e-5)


def test_a_loop_of_tapes_reuses_its_memory():
    engine, sizes = fw.webgpu.ComputeEngine(), []
    w = engine.zeros(1000)
    for _ in range(8):
        with engine.tape(w) as tape:
            loss = engine.sum(engine.tanh(engine.add(w, 1.0)))
        engine.sgd_update(w, tape.backward(loss))
        sizes.append(engine.reserved_bytes)
    assert sizes[2] == sizes[-1]


def test_each_thread_has_its_own_tape(engine):
    def differentiate(factor):
        with engine.tape(w) as tape:
            barrier.wait(30)
            grads[factor] = tape.backward(engine.mul(w, factor)).item()

    w, grads, barrier = engine.zeros(()), {}, threading.Barrier(2)
    threads = [threading.Thread(target=differentiate, args=(factor,)) for factor in (2, 3)]
    for action in (threading.Thread.start, threading.Thread.join):
        list(map(action, threads))
    assert grads == {2: 2, 3: 3}


@pytest.mark.parametrize("recorded", [False, True])
@pytest.mark.parametrize(
    ("code", "message"),
    [
        ("y = e.tanh(h); e.add(h, 1, out=h)", r"tanh needs its x, \[1, 2\], which has been overwritten"),
        ("y = e.mul(h, h, out=h)", "mul needs its b"),
        ("y = e.mul(h, c); e.copy(e.zeros(1), c.reshape(2))", "mul needs its b"),
        ("y = e.mul(w, c); e.sgd_update(c, c)", "mul needs its b"),
        ("y = e.softmax(h); e.mul(y, 2, out=y)", "softmax needs its result"),
        ("e.grad_scale(h, 2); y = h", "through grad_scale, which has no backward pass"),
        ("e.grad_accumulate(c, h); y = c", "through grad_accumulate"),
        ("y = e.top_k(h, 1)[0]", "through top_k"),
        ("y = e.grad_norm(h)", "through grad_norm"),
        ("y = e.tanh_backward(c, h)", "through tanh_backward"),
        ("y = e.affine_dequantize(e.zeros((1, 2), 'uint8'), h, c)", "through affine_dequantize"),
        ("y = e.gather(h, (2,), [1])", "through the shader strided_copy"),
        ("with tape.paused(): y = e.add(h, 1, out=h)", "overwritten off the tape"),
        ("y = e.rope(q, q, h.reshape(1, 1, 2), c.reshape(1, 1, 2))[0]", "rope has no gradient for its cos"),
        slow("y = e.attention(q, q, q, mask=e.sum(h))", "attention has no gradient for its mask"),
        slow("y = e.attention(h.reshape(q.shape), q, q, with_record=True)[1]", "through its record"),
    ],
)
def test_a_gradient_that_would_be_wrong_is_an_error(engine, code, message, recorded):
    """Each loss also depends on `w` directly, so there would be a plausible gradient to return."""
    w, c, q = map(engine.tensor, randn((1, 2), (1, 2), (1, 1, 1, 2)))
    with engine.record() if recorded else contextlib.nullcontext():
        with engine.tape(w) as tape:
            exec(code, scope := {"e": engine, "tape": tape, "w": w, "c": c, "q": q, "h": engine.mul(w, 2.0)})
            loss = engine.add(engine.sum(scope["y"]), engine.sum(w))
        with pytest.raises(RuntimeError, match=message):
            tape.backward(loss)


def test_writes_from_the_host_and_by_plans_are_seen(engine):
    w, x = engine.zeros(2), engine.zeros(2)
    with engine.record() as plan:
        result = engine.add(x, 1, out=x), engine.add(x, 1)
    with engine.record() as outer:
        plan()
    for saved, overwrite in ((x, lambda: engine.write(x, [1])), *itertools.product(result, (plan, outer))):
        with engine.tape(w) as tape:
            loss = engine.sum(engine.mul(w, saved))
        overwrite()
        with pytest.raises(RuntimeError, match="mul needs its b"):
            tape.backward(loss)


def test_misuse(engine):
    w, unused = engine.zeros(2), engine.zeros(2)
    early = engine.sum(w)
    with engine.record() as plan:
        pass
    with engine.tape([w, unused]) as tape:
        loss = engine.sum(w)
        for refused, message in (
            (plan, "cannot see into a plan"),
            (engine.record().__enter__, "open the tape inside the recording"),
            (engine.tape(w).__enter__, "no second derivatives"),
            (lambda: tape.backward(early), "not computed from the parameters"),
            (lambda: tape.backward(w), "one element, unless grad_out is given"),
            (lambda: tape.backward(loss, w), r"grad_out must have shape \[\]"),
            (lambda: tape.backward(loss, math.nan), "grad_out must be finite"),
        ):
            with pytest.raises((RuntimeError, ValueError), match=message):
                refused()
    with engine.record(), pytest.raises(RuntimeError, match="same plan"):
        tape.backward(loss)
    with engine.tape(w), pytest.raises(RuntimeError, match="no second derivatives"):
        tape.backward(loss)
    for message in (r"does not depend on params\[1\]", "already run"):
        with pytest.raises(RuntimeError, match=message):
            tape.backward(loss)
