"""Captured steps against the same steps called plainly."""

import contextlib
import copy
import gc
import random
import weakref
from collections import namedtuple

import pytest
import torch
import torch.nn.functional as F
from support import DEVICE
from torch import nn
from torch.optim import lr_scheduler

import fusewright as fw
from fusewright import graphs

pytestmark = pytest.mark.gpu

OPTIMIZERS = {
    "ours": lambda params: fw.optim.AdamW(params, 0.01, max_grad_norm=0.5),
    "fused": lambda params: torch.optim.AdamW(params, 0.01, fused=True, capturable=True),
    "foreach": lambda params: torch.optim.AdamW(params, 0.01, capturable=True),
    "tensor lr": lambda params: torch.optim.Adam(params, torch.tensor(0.01, device=DEVICE), capturable=True),
    "cpu tensor lr": lambda params: fw.optim.AdamW(params, torch.tensor(0.01)),
    "rmsprop": lambda params: torch.optim.RMSprop(params, 0.01, capturable=True),
    "fused sgd": lambda params: torch.optim.SGD(params, 0.1, momentum=0.9, fused=True),
    "sgd": lambda params: torch.optim.SGD(params, 0.1, momentum=0.9),
}


def rand(*shape):
    return torch.randn(shape, device=DEVICE)


class Run:
    """A model and its optimizer. `wrap` captures a function or not, and counts the calls that skip it."""

    def __init__(self, captures=True, optimizer="fused"):
        torch.manual_seed(0)
        layers = (
            nn.Linear(8, 16, bias=False),
            nn.BatchNorm1d(16),
            nn.Tanh(),
            nn.Dropout(0.25),
            nn.Linear(16, 8),
        )
        self.model, self.captures, self.replays = nn.Sequential(*layers).to(DEVICE), captures, 0
        self.optimizer = OPTIMIZERS[optimizer](self.model.parameters())

    def wrap(self, fn):
        def inner(*args, **kwargs):
            self.replays -= 1
            return fn(*args, **kwargs)

        def outer(*args, **kwargs):
            self.replays += 1
            return wrapped(*args, **kwargs)

        wrapped = fw.capture(inner) if self.captures else inner
        return outer

    def loss(self, x):
        return F.mse_loss(self.model(x).float(), x.flip(1))

    def step(self, x):
        self.optimizer.zero_grad()
        (loss := self.loss(x)).backward()
        self.optimizer.step()
        return loss

    def state(self):
        grads = [param.grad for param in self.model.parameters()]
        return copy.deepcopy((self.model.state_dict(), self.optimizer.state_dict()["state"], grads))


def assert_same(program, optimizer="fused", replays=3):
    """`program(run)` yields the same values, and ends in the same state, whether it captures or not."""
    runs, results = [], []
    for captures in (False, True):
        runs.append(run := Run(captures, optimizer))
        results.append(([*program(run)], run.state(), rand(3)))
    torch.testing.assert_close(*results, rtol=1e-4, atol=1e-5)
    assert runs[1].replays >= replays


@pytest.mark.parametrize("optimizer", OPTIMIZERS)
def test_training_with_dropout_and_a_schedule(optimizer):
    def program(run):
        step, schedule = (
            run.wrap(run.step),
            lr_scheduler.StepLR(run.optimizer, 5 if optimizer == "sgd" else 1, 0.8),
        )
        for _ in range(15):
            yield step(rand(4, 8)), getattr(run.optimizer, "grad_norm", None)
            schedule.step()
        yield float(run.optimizer.param_groups[0]["lr"])

    assert_same(program, optimizer, replays=6 if optimizer == "sgd" else 12)


@pytest.mark.parametrize("set_to_none", [True, False])
@pytest.mark.parametrize("where", ["first", "last", "outside"])
def test_zero_grad_anywhere_while_shapes_alternate(where, set_to_none):
    def program(run):
        def zero_grad(here):
            if here == where:
                run.optimizer.zero_grad(set_to_none)

        @run.wrap
        def step(x):
            zero_grad("first")
            run.loss(x).backward()
            run.optimizer.step()
            zero_grad("last")

        for rows in [4, 9, 2] * 7:
            zero_grad("outside")
            yield step(rand(rows, 8)), run.state()

    assert_same(program, replays=6)


@pytest.mark.parametrize("update", ["by a flag", "captured apart", "uncaptured"])
def test_gradient_accumulation(update):
    def program(run):
        def apply():
            run.optimizer.step()
            run.optimizer.zero_grad()

        @run.wrap
        def step(x, is_last):
            run.loss(x).backward()
            if is_last:
                apply()

        outside = run.wrap(apply) if update == "captured apart" else apply
        for i in range(32):
            step(rand(4 + i % 2, 8), update == "by a flag" and i % 4 == 3)
            if update != "by a flag" and i % 4 == 3:
                outside()
            yield run.state()

    assert_same(program, "ours", replays=15)


@pytest.mark.parametrize("inside", [False, True])
def test_modes_switch_between_calls(inside):
    def program(run):
        @run.wrap
        def step(x):
            if inside:
                run.model.train()
            return run.step(x)

        predict = run.wrap(run.model)
        for i in range(40):
            run.model.train(i % 2 == 0)
            run.model[0].requires_grad_(i < 20)
            yield step(rand(4, 8)), run.model[3].training
            with torch.inference_mode() if i % 3 else torch.no_grad():
                yield predict(rand(4, 8))

    assert_same(program, replays=30)


@pytest.mark.parametrize("optimizer", ["ours", "fused"])
@pytest.mark.parametrize("change", ["load", "swap data", "weight decay", "new layer", "eager step"])
def test_state_changes_between_calls(change, optimizer):
    def program(run):
        step, kept = run.wrap(run.step), []
        for i in range(16):
            yield step(rand(4, 8)).detach()
            if i == 3:
                saved = copy.deepcopy((run.model.state_dict(), run.optimizer.state_dict()))
            elif i == 7 and change == "load":
                kept.append(run.optimizer.state_dict())  # which keeps the old moments alive
                run.model.load_state_dict(saved[0])
                run.optimizer.load_state_dict(saved[1])
            elif i == 7 and change == "swap data":
                run.model[0].weight.data = rand(16, 8)
            elif i == 7 and change == "weight decay":
                run.optimizer.param_groups[0]["weight_decay"] = 5.0
            elif i == 7 and change == "new layer":
                run.model[2] = nn.Sigmoid()
            elif i == 7:
                run.step(rand(4, 8))

    assert_same(program, optimizer, replays=9)


@pytest.mark.parametrize("optimizer", ["ours", "fused"])
def test_autocast_with_a_grad_scaler(optimizer):
    def program(run):
        scaler = torch.amp.GradScaler(init_scale=256.0, growth_interval=2)

        @run.wrap
        def step(x, factor):
            with torch.autocast("cuda", torch.float16):
                loss = run.loss(x)
            scaler.scale(loss * factor).backward()
            scaler.unscale_(run.optimizer)
            nn.utils.clip_grad_norm_(run.model.parameters(), 0.1)
            scaler.step(run.optimizer)
            scaler.update()
            run.optimizer.zero_grad()
            return loss

        for i in range(10):
            yield step(rand(4, 8), torch.tensor(torch.inf if i == 6 else 1.0)), scaler.get_scale()

    assert_same(program, optimizer)


def test_a_surrounding_autocast_does_not_freeze_the_weights():
    def program(run):
        predict = run.wrap(run.model)
        for i in range(12):
            with torch.no_grad(), torch.autocast("cuda", torch.bfloat16, enabled=i % 2 == 0):
                yield run.model(rand(4, 8)), predict(rand(4, 8))  # the first fills the cache of casts
            run.model[4].weight.data.add_(0.1)

    assert_same(program)


def test_nested_arguments_and_arguments_changed_in_place():
    Pair = namedtuple("Pair", "first second")

    def program(run):
        @run.wrap
        def step(batch, scale, *, total):
            total += batch["pair"].first.to(DEVICE).sum() * scale
            batch["pair"].second.mul_(2)
            return {"rows": len(batch["x"][0]), "pair": Pair(batch["x"][0], batch["x"][1] + total)}

        total = rand()
        for i in range(24):
            x, y = rand(3, 2).T, rand(2, 3)
            batch = {"x": [x, y], "pair": Pair(torch.randn(3), y if i % 2 else rand(2, 3))}
            result = step(batch, 2 if i < 12 else 0.5, total=total)
            yield result["rows"], result["pair"].first, result["pair"].second, batch, total.clone()

    assert_same(program, replays=12)


@pytest.mark.parametrize("kind", ["fresh", "reused", "marked inside", "trained"])
def test_an_argument_that_requires_grad(kind):
    def program(run):
        x = rand(4, 8).requires_grad_()
        if kind == "trained":
            run.optimizer.add_param_group({"params": [x]})

        @run.wrap
        def step(x):
            x.requires_grad_()
            run.optimizer.zero_grad()
            [slope] = torch.autograd.grad(run.model(x).sum(), x, create_graph=True)
            slope.square().mean().backward()
            run.optimizer.step()

        for _ in range(9):
            if kind in ("fresh", "marked inside"):
                x = rand(4, 8).requires_grad_(kind == "fresh")
            step(x)
            yield x.detach().clone(), x.grad.clone()

    assert_same(program, "sgd")


def test_closures_generators_methods_and_nesting():
    def program(run):
        generator, average, weight = torch.Generator(DEVICE).manual_seed(1), rand(), torch.tensor(2.0)
        inner = fw.capture(Run.step) if run.captures else Run.step

        @run.wrap
        def step():
            loss = inner(run, weight * torch.randn(4, 8, device=DEVICE, generator=generator))
            average.lerp_(loss.detach(), 0.1)

        for i in range(12):
            weight.fill_(1 + i // 6)
            yield step(), average.clone()

    assert_same(program, replays=6)


def test_a_replay_counts_as_a_change_of_the_weights():
    step = (run := Run(optimizer="sgd")).wrap(run.step)
    for _ in range(5):
        step(rand(4, 8))
    stale = run.model[0].weight.square().sum()
    step(rand(4, 8))
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        stale.backward()


def test_a_replay_never_waits_for_the_gpu():
    step = (run := Run(optimizer="ours")).wrap(run.step)
    for _ in range(4):
        step(rand(4, 8))
    run.optimizer.param_groups[0]["lr"] = 0.5
    torch.cuda.set_sync_debug_mode("error")
    try:
        step(rand(4, 8))
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert run.replays == 2


def test_our_dropout_draws_anew():
    def program(run):
        block, x = fw.nn.FusedFFN(16, 32, 0.5, residual=False, device=DEVICE), rand(32, 16)
        predict = run.wrap(block)
        with torch.no_grad(), fw.backend("triton"):
            masks = [predict(x) == 0 for _ in range(7)]
        assert 0.3 < (masks[-1] != masks[-2]).float().mean() < 0.7
        yield masks

    assert_same(program)


def test_graphs_are_bounded_and_freed(monkeypatch):
    def program(run):
        step = run.wrap(run.step)
        with pytest.warns(match="has its 2 graphs") if run.captures else contextlib.nullcontext():
            yield [step(rand(rows, 8)).detach() for rows in range(2, 7) for _ in range(6)]
        assert run.replays == (6 if run.captures else 0)
        models.append(weakref.ref(run.model))

    models = []
    monkeypatch.setattr(graphs, "MAX_GRAPHS", 2)
    assert_same(program)
    gc.collect()
    assert [model() for model in models] == [None, None]


def test_a_number_that_always_changes_is_followed_and_warned_of(monkeypatch):
    monkeypatch.setattr(graphs, "MAX_SIGNATURES", 4)
    x, scale = rand(3), fw.capture(lambda x, factor: x * factor)
    with pytest.warns(match="pass numbers that change as tensors"):
        assert all(torch.equal(scale(x, i), x * i) for i in range(9))


def test_a_function_of_cpu_tensors_is_just_called():
    run, weight = Run(), torch.ones(3, requires_grad=True)
    forward = run.wrap(lambda x: (weight * x).sum())
    for _ in range(6):
        forward(torch.ones(3)).backward()
    assert run.replays == 0 and weight.grad.tolist() == [6, 6, 6]


def assert_refused(run, call, message):
    """The refused call changes nothing, and plain and captured steps both work afterwards."""
    for _ in range(12):
        before = run.state()
        try:
            call()
        except RuntimeError as error:
            assert str(error).startswith("capture: ") and message in str(error)
            break
    else:
        pytest.fail("not refused")
    torch.testing.assert_close(run.state(), before, rtol=0, atol=0)
    assert not any(torch.is_tensor(group["lr"]) for group in run.optimizer.param_groups)
    assert run.step(rand(4, 8)).isfinite()
    assert_same(lambda run: map(run.wrap(run.step), rand(6, 4, 8)))


@pytest.mark.parametrize(
    ("extra", "message"),
    [
        (lambda run, loss: loss.item(), "loss.item()"),
        (lambda run, loss: loss.cpu().numel(), "can't wait for the GPU"),
        (lambda run, loss: loss[loss > 0].sum(), "boolean indexing"),
        (lambda run, loss: torch.cuda.synchronize(), "can't wait for the GPU"),
        (lambda run, loss: loss * torch.tensor([1.0, 2.0], device=DEVICE), "constant tensors beforehand"),
        (lambda run, loss: loss * random.random(), "random numbers on the host"),
        (lambda run, loss: loss * torch.rand(()), "random numbers on the host"),
        (lambda run, loss: run.schedule.step(), "`scheduler.step()` after"),
        (lambda run, loss: run.optimizer.param_groups[0].update(lr=0.3), "sets its optimizer's `lr`"),
        (lambda run, loss: run.losses.append(loss), "stores a new tensor"),
        (lambda run, loss: object(), "returns an instance of object"),
    ],
)
def test_what_a_graph_cannot_repeat_is_refused(extra, message):
    run = Run(optimizer="ours")
    run.schedule, run.losses = lr_scheduler.StepLR(run.optimizer, 1000), []
    step = fw.capture(lambda x: extra(run, run.step(x).detach()))
    assert_refused(run, lambda: step(rand(4, 8)), message)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (torch.optim.Adam, "Pass `capturable=True` to Adam"),
        (torch.optim.Adagrad, "keeps state on the host"),
        (torch.optim.SGD, "`lr` a graph can't follow"),
        (fw.optim.AdamW, "cycle_momentum=False"),
    ],
)
def test_an_optimizer_that_a_graph_cannot_follow_is_refused(make, message):
    run = Run()
    run.optimizer, step = make(run.model.parameters()), fw.capture(run.step)
    schedule = lr_scheduler.OneCycleLR(run.optimizer, 0.01, 100, cycle_momentum=make is fw.optim.AdamW)
    assert_refused(run, lambda: (step(rand(4, 8)), schedule.step()), message)


def test_a_tensor_replaced_between_calls_is_refused():
    run = Run()
    step = fw.capture(lambda: run.step(run.x))
    assert_refused(run, lambda: (setattr(run, "x", rand(4, 8)), step()), "Pass new tensors as arguments")


def test_autograd_across_the_boundary_is_refused():
    run = Run()
    forward, step = fw.capture(run.model), fw.capture(run.step)
    assert_refused(run, lambda: forward(rand(4, 8)).sum().backward(), "Call `backward()` inside")
    assert_refused(run, lambda: step(2 * rand(4, 8).requires_grad_()), "takes a tensor that has a `grad_fn`")


@pytest.mark.filterwarnings("ignore:The AccumulateGrad node")
def test_a_prediction_kept_with_its_grad_fn_is_named():
    run = Run()
    kept, step = run.model(rand(4, 8)), fw.capture(run.step)
    assert_refused(run, lambda: step(rand(4, 8)), "Delete or detach it")
    del kept
    assert all(step(rand(4, 8)).isfinite() for _ in range(5))


def test_a_grad_scaler_survives_a_refusal():
    run, scaler = Run(optimizer="sgd"), torch.amp.GradScaler()

    def step(x):
        run.optimizer.zero_grad()
        scaler.scale(run.loss(x)).backward()
        scaler.unscale_(run.optimizer)
        scaler.step(run.optimizer)
        scaler.update()

    captured = fw.capture(step)
    assert_refused(run, lambda: captured(rand(4, 8)), "GradScaler needs")
    step(rand(4, 8))


@pytest.mark.parametrize("checkpointing", [False, True])
def test_a_patched_model_with_lora(checkpointing):
    peft = pytest.importorskip("peft")
    from models import build

    def program(run):
        model = peft.get_peft_model(build(dtype=torch.bfloat16), peft.LoraConfig(target_modules="all-linear"))
        if checkpointing:
            model.gradient_checkpointing_enable({"use_reentrant": False})
        fw.patch(model.train())
        optimizer = fw.optim.AdamW([p for p in model.parameters() if p.requires_grad], 0.01)

        @run.wrap
        def step(batch):
            with torch.autocast("cuda", torch.bfloat16):
                output = model(**batch, use_cache=False)
            output.loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            return output.loss

        losses = []
        for i in range(9):
            ids, mask = torch.randint(8, (2, 32), device=DEVICE), torch.ones(2, 32, device=DEVICE).long()
            mask[1, : 1 + i] = 0
            losses.append(step({"input_ids": ids, "attention_mask": mask, "labels": ids}).detach())
        assert losses[-1] < losses[0]
        return torch.stack(losses)

    plain, captured = program(Run(False)), program(run := Run())
    torch.testing.assert_close(captured, plain, rtol=2e-3, atol=0)
    assert run.replays == 6


def test_a_compiled_model():
    def program(run):
        run.model.compile(backend="aot_eager")
        yield from map(run.wrap(run.step), rand(7, 4, 8))

    assert_same(program)
