"""What `capture` decides on the host, with the CPU standing in for the GPU."""

import copy
import dataclasses
from collections import UserDict, namedtuple

import numpy as np
import pytest
import torch
from torch import nn
from torch.optim.lr_scheduler import ChainedScheduler, StepLR

import fusewright as fw
from fusewright.graphs import trees
from fusewright.graphs.observer import Observer
from fusewright.graphs.state import StepState

Pair = namedtuple("Pair", "first second")


@dataclasses.dataclass(frozen=True)
class Batch:
    x: object
    name: str = "batch"


class Training:
    def __init__(self, optimizer=fw.optim.AdamW):
        self.model = nn.Sequential(nn.Linear(4, 4), fw.nn.FusedFFN(4, 8), nn.Dropout(), nn.BatchNorm1d(4))
        self.optimizer, self.target = optimizer(self.model.parameters()), torch.randn(3, 4)
        self.schedule = ChainedScheduler([StepLR(self.optimizer, 1000)])

    def step(self, x):
        self.optimizer.zero_grad()
        (loss := (self.model(x) - self.target).square().mean()).backward()
        self.optimizer.step()
        return loss

    def observe(self, extra=lambda self, loss: loss):
        extra(self, self.step(x := torch.randn(3, 4)))
        self.old_grads = [param.grad for param in self.model.parameters()]
        (seen := Observer(x.device)).run(lambda: extra(self, self.step(x)), [x])
        return seen

    def state(self):
        (state := StepState()).add(self.observe())
        return state


def test_without_a_gpu_it_calls_the_function():
    @fw.capture
    def scale(x, *, by):
        """Scales."""
        calls.append(x.item())
        return x * by

    calls, x = [], torch.ones((), requires_grad=True)
    for _ in range(6):
        scale(x, by=2).backward()
    assert (len(calls), x.grad, scale.__name__, scale.__doc__) == (6, 12, "scale", "Scales.")
    with pytest.raises(TypeError, match="capture: fn must be callable, got Tensor"):
        fw.capture(x)


def test_containers_keep_their_types_and_the_original_is_untouched():
    from transformers.modeling_outputs import CausalLMOutput

    x = torch.ones(2)
    tree = [Pair(x, 3), UserDict(a=(x, None)), Batch(x), x.max(0), CausalLMOutput(loss=x), x.shape]
    doubled = trees.map_tensors(lambda x: 2 * x, tree)
    assert list(map(type, doubled)) == list(map(type, tree)) and doubled[4].loss is doubled[4]["loss"]
    assert [x.sum().item() for x in trees.tensors(doubled)] == [4, 4, 4, 2, 0, 4]
    assert [x.sum().item() for x in trees.tensors(tree)] == [2, 2, 2, 1, 0, 2]


def test_signatures_differ_in_all_that_a_graph_bakes_in():
    x, y, trained = torch.ones(2), torch.ones(2), torch.ones(2, requires_grad=True)
    objects = [nn.Parameter(x), nn.Parameter(x), nn.Tanh(), nn.Tanh(), trained]
    tensors = [x, y, x[:1], y.double(), y.clone().requires_grad_(), 2 * trained]
    seconds = [*tensors, *objects, 1, 1.0, True, 2, None, "a", [y], (y,), {"a": y}, {"b": y}, Batch(y)]

    def keys(first):
        return {trees.Signature((first, second), {id(trained)}).key for second in seconds}

    assert len(keys(x)) == len(seconds) and keys(x) == keys(x)
    assert trees.Signature({"x": x}, ()).key == trees.Signature({"x": torch.zeros(2)}, ()).key
    signature = trees.Signature((x, [x, y], objects[0], np.ones(2)), ())
    assert list(map(id, signature.inputs)) == [id(x), id(y)] and signature.opaque == [np.ndarray]


def test_a_step_depends_on_its_weights_its_optimizer_and_its_closure(path):
    if path == "triton" and torch.cuda.is_available():
        pytest.skip("its tensors are on the CPU, and the interpreter is off")
    seen = (run := Training()).observe()
    moments = trees.tensors(run.optimizer.state)
    expected = [*run.model.parameters(), *run.model.buffers(), *moments, run.target]
    assert set(seen.tensors) == set(map(id, expected)) and not seen.problems
    assert seen.optimizers == {run.optimizer} and seen.modules >= {run.model, run.model[2]}


@pytest.mark.parametrize(
    ("optimizer", "extra", "message"),
    [
        (torch.optim.Adam, lambda run, loss: loss, "capturable=True"),
        (torch.optim.SGD, lambda run, loss: run.schedule.step(), "steps a scheduler"),
        (torch.optim.SGD, lambda run, loss: setattr(run, "target", run.target * 0.9), "shape [3, 4] outside"),
        (torch.optim.SGD, lambda run, loss: run, "returns an instance of Training"),
    ],
)
def test_what_a_graph_cannot_repeat_is_noticed(optimizer, extra, message):
    [problem] = Training(optimizer).observe(extra).problems
    assert message in problem


def test_a_result_that_awaits_its_backward_pass_is_noticed():
    seen, layer = Observer(torch.device("cpu")), nn.Linear(2, 2)
    assert seen.run(lambda: layer(torch.ones(2)), []).grad_fn and "backward()" in seen.problems[0]


def test_modes_tell_graphs_apart_and_leave_them_valid():
    state = (run := Training()).state()
    flags, modes = state.flags(), [state.modes()]
    for switch in (run.model[2].eval, run.optimizer.zero_grad, lambda: run.model[0].requires_grad_(False)):
        switch()
        modes.append(state.modes())
    run.optimizer.param_groups[0]["lr"] = 0.5
    run.model.load_state_dict(copy.deepcopy(run.model.state_dict()))
    assert len(set(modes)) == 4 and state.stale_reason() is None
    state.set_flags(flags)
    assert run.model[2].training and run.model[0].weight.requires_grad


@pytest.mark.parametrize(
    ("optimizer", "change", "message"),
    [
        (fw.optim.AdamW, lambda run: run.optimizer.load_state_dict(run.saved), "replaced"),
        (fw.optim.AdamW, lambda run: run.model.double(), "replaced"),
        (fw.optim.AdamW, lambda run: setattr(run, "target", None), "replaced"),
        (fw.optim.AdamW, lambda run: run.model.pop(2), "replaced"),
        (fw.optim.AdamW, lambda run: run.optimizer.param_groups[0].update(betas=(0.5, 0.9)), "`betas`"),
        (fw.optim.AdamW, lambda run: setattr(run.optimizer, "max_grad_norm", 2.0), "`max_grad_norm`"),
        (fw.optim.AdamW, lambda run: run.model[3].num_batches_tracked.add_(1), "CPU tensor"),
        (torch.optim.SGD, lambda run: run.optimizer.param_groups[0].update(lr=0.5), "`lr`"),
    ],
)
def test_a_change_that_outdates_a_graph_is_noticed(optimizer, change, message):
    state = (run := Training(optimizer)).state()
    run.saved = run.optimizer.state_dict()
    assert state.stale_reason() is None
    change(run)
    assert message in state.stale_reason()
