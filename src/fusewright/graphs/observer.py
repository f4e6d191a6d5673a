"""Watches one eager call of a step, to learn what it depends on and whether a graph could repeat it."""

import gc
import inspect
import weakref
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler
from torch.optim.optimizer import register_optimizer_step_pre_hook
from torch.overrides import TorchFunctionMode

from fusewright.graphs import trees
from fusewright.optim import AdamW
from fusewright.optim.step import clip_and_step

T = TypeVar("T")

_BACKWARD = (Tensor.backward, torch.autograd.backward, torch.autograd.grad)
_GET_GRAD = inspect.getattr_static(Tensor, "grad").__get__


def instances(kind: type[T]) -> list[T]:
    """All live objects of a class. Schedulers and scalers have no hooks, and nothing points to them."""
    return [value for value in gc.get_objects() if issubclass(type(value), kind)]


class Observer(TorchFunctionMode):
    """After `run`, `tensors` holds those that the step used and that outlive it, other than gradients."""

    def __init__(self, device: torch.device) -> None:
        super().__init__()
        self.device = device
        self.tensors: weakref.WeakValueDictionary[int, Tensor] = weakref.WeakValueDictionary()
        self.modules: set[nn.Module] = set()
        self.optimizers: set[Optimizer] = set()
        self.generators: set[torch.Generator] = set()
        self.devices: set[torch.device] = set()  # of the same type as `device`
        self.problems: list[str] = []  # each completes "the step ...", and says what to change
        self._created: weakref.WeakValueDictionary[int, Tensor] = weakref.WeakValueDictionary()
        self._grads: weakref.WeakValueDictionary[int, Tensor] = weakref.WeakValueDictionary()
        self._ran_backward = False

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        frame = inspect.currentframe()
        while frame := frame and frame.f_back:  # a global module hook would turn off `patch`'s fusions
            if frame.f_code is clip_and_step.__code__:  # its cached tables take no part in a graph
                return result
            if frame.f_code is nn.Module.__call__.__code__:
                self.modules.add(frame.f_locals["self"])
        self._ran_backward |= func in _BACKWARD
        for leaf in trees.leaves((args, kwargs)):
            if isinstance(leaf, Tensor):
                self._note(leaf)
            elif isinstance(leaf, torch.Generator):
                self.generators.add(leaf)
        for tensor in trees.tensors(result):
            if func == _GET_GRAD:
                self._grads[id(tensor)] = tensor
            elif id(tensor) not in self.tensors:
                self._created[id(tensor)] = self._note(tensor)
        return result

    def _note(self, tensor: Tensor) -> Tensor:
        self.tensors[id(tensor)] = tensor
        if tensor.device.type == self.device.type:
            self.devices.add(tensor.device)
        return tensor

    def run(self, call: Callable[[], Any], inputs: list[Tensor]) -> Any:
        epochs = [(s, s.last_epoch) for s in instances(LRScheduler) if hasattr(s, "last_epoch")]
        hook = register_optimizer_step_pre_hook(lambda optimizer, *_: self.optimizers.add(optimizer))
        with hook, torch.compiler.set_stance("force_eager"), self:
            result = call()
        if any(scheduler.last_epoch != epoch for scheduler, epoch in epochs):
            self.problems.append("steps a scheduler. Call `scheduler.step()` after the captured function")
        if self.devices != {self.device}:
            self.problems.append("must stay on one GPU, the current one. See `torch.cuda.set_device`")
        if not all(x.is_leaf for x in inputs):
            self.problems.append("takes a tensor that has a `grad_fn`. Detach it, or compute it in the step")
        self.problems += [*self._optimizer_problems(), *self._result_problems(result)]
        if not self.problems:
            result = trees.map_tensors(lambda x: x.detach().clone(), result)  # lets go of what it refers to
            self._keep_state(inputs)
        return result

    def _optimizer_problems(self) -> Iterator[str]:
        for optimizer in self.optimizers:
            name, state = type(optimizer).__name__, trees.leaves(optimizer.state)
            if isinstance(optimizer, AdamW):
                continue
            if not all(group.get("capturable", True) for group in optimizer.param_groups):
                yield f"uses an optimizer that is not capturable. Pass `capturable=True` to {name}"
            elif any(x is not None and getattr(x, "device", None) != self.device for x in state):
                yield f"uses {name}, which keeps state on the host. Use another, such as `fw.optim.AdamW`"

    def _result_problems(self, result: Any) -> Iterator[str]:
        for leaf in trees.leaves(result):
            if not isinstance(leaf, (Tensor, *trees.CONSTANTS)):
                yield f"returns an instance of {type(leaf).__name__}. Return tensors, alone or in containers"
            elif isinstance(leaf, Tensor) and leaf.device != self.device:
                yield "returns a CPU tensor. Return it on the GPU, and move it after the call"
            elif isinstance(leaf, Tensor) and leaf.grad_fn and not self._ran_backward:
                yield (
                    "returns a tensor that needs a backward pass, and autograd can't see into a graph. "
                    "Call `backward()` inside the step, or call the step under `torch.no_grad()`"
                )

    def _keep_state(self, inputs: list[Tensor]) -> None:
        """Forgets the tensors that belong to one call, and complains of any other that the call left."""
        gc.collect()
        for optimizer in self.optimizers:
            for tensor in trees.tensors((optimizer.param_groups, optimizer.state)):
                self._note(tensor)
        grads = [x.grad for x in self.tensors.values() if x.is_leaf and x.grad is not None]
        if any(grad.is_sparse for grad in grads):
            self.problems.append("leaves sparse gradients. Pass `sparse=False` to the embedding")
        reported = [value for optimizer in self.optimizers for value in vars(optimizer).values()]
        rates = [group.get("lr") for optimizer in self.optimizers for group in optimizer.param_groups]
        trained = self.trained
        copied = [x for x in inputs if id(x) not in trained]
        for value in (*grads, *self._grads.values(), *reported, *rates, *copied):
            self.tensors.pop(id(value), None)
        self.problems += [
            f"stores a new tensor of shape {list(x.shape)} outside itself, which a replay would not do. "
            "Return it, or update an existing tensor in place"
            for key, x in self._created.items()
            if key in self.tensors
        ]

    @property
    def trained(self) -> set[int]:
        """The ids of the optimizers' parameters."""
        groups = [group for optimizer in self.optimizers for group in optimizer.param_groups]
        return {id(param) for group in groups for param in group["params"]}
