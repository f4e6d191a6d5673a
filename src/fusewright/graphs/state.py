"""What a step depends on besides its arguments. It is checked before every replay."""

import weakref
from collections.abc import Hashable
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from fusewright.graphs.observer import Observer
from fusewright.optim import AdamW

_IMMUTABLE = frozenset({type(None), bool, int, float, str, tuple, torch.dtype})
_REPLACED = (
    "reads a tensor or module that is replaced or moved between calls. Pass new tensors as arguments, "
    "or update one in place"
)


class StepState:
    """The tensors, modules and optimizers that calls with one signature were seen to use.

    Tensors and modules are held weakly, since one that is freed has been replaced.
    """

    def __init__(self) -> None:
        self.tensors: list[Any] = []  # these four hold weak references
        self.leaves: list[Any] = []  # the tensors that may get gradients
        self.modules: list[Any] = []
        self._host_scalars: list[Any] = []
        self.optimizers: list[Optimizer] = []
        self.generators: set[torch.Generator] = set()
        self._expected = self._constants()

    def add(self, seen: Observer) -> bool:
        """Whether anything was new, which changes the meaning of `modes`."""
        sizes = len(self.tensors), len(self.leaves), len(self.modules)
        tensors = [x for x in seen.tensors.values() if x.layout == torch.strided]
        trained = seen.trained
        _extend(self.tensors, tensors)
        _extend(self.leaves, [x for x in tensors if x.is_leaf and (x.requires_grad or id(x) in trained)])
        _extend(self.modules, list(nn.ModuleList(seen.modules).modules())[1:])
        _extend(self._host_scalars, [x for x in tensors if x.is_cpu and x.numel() == 1])
        self.optimizers += seen.optimizers.difference(self.optimizers)
        self.generators |= seen.generators
        self._expected = self._constants()
        return sizes != (len(self.tensors), len(self.leaves), len(self.modules))

    def modes(self) -> Hashable:
        """What may switch back and forth. Each value gets a graph of its own."""
        return (*self.flags(), bytes([leaf().grad is None for leaf in self.leaves]))

    def flags(self) -> tuple[bytes, bytes]:
        training = bytes([module().training for module in self.modules])
        return training, bytes([tensor().requires_grad for tensor in self.tensors])

    def set_flags(self, flags: tuple[bytes, bytes]) -> None:
        for module, training in zip(self.modules, flags[0], strict=True):
            module().training = bool(training)
        for tensor, requires_grad in zip(self.tensors, flags[1], strict=True):
            if tensor().is_leaf:
                tensor().requires_grad_(bool(requires_grad))

    def stale_reason(self) -> str | None:
        """Why the graphs are out of date, if they are."""
        if any([module() is None for module in self.modules]):
            return _REPLACED
        try:
            addresses, scalars, options = constants = self._constants()
        except AttributeError:  # a dead reference gave None
            return _REPLACED
        if constants == self._expected:
            return None
        if addresses != self._expected[0]:
            return _REPLACED
        if scalars != self._expected[1]:
            return "reads a CPU tensor whose value keeps changing. Keep it on the GPU"
        pairs = [(now, self._expected[2].get(key, {})) for key, now in options.items()]
        name = min(
            (name for now, old in pairs for name in now if now[name] != old.get(name)), default="params"
        )
        if name == "lr":
            return (
                "has an optimizer whose `lr` a graph can't follow. Pass it `fused=True` or `capturable=True`"
            )
        return (
            f"has an optimizer whose `{name}` keeps changing. Only `lr` can follow a schedule, so keep "
            "the rest constant (for OneCycleLR and CyclicLR, pass `cycle_momentum=False`)"
        )

    def groups_with_host_lr(self) -> list[dict[str, Any]]:
        """The parameter groups whose learning rate is on the host, and could be read from the device."""
        return [
            g for optimizer in self.optimizers for g in optimizer.param_groups if _can_upload_lr(optimizer, g)
        ]

    def _constants(self) -> tuple[list[int], list[Any], dict[int, dict[str, Any]]]:
        """What a graph has baked in: addresses, CPU scalars, and each parameter group's options."""
        addresses = [tensor().data_ptr() for tensor in self.tensors]
        options: dict[int, dict[str, Any]] = {}
        for optimizer in self.optimizers:
            addresses += map(id, chain.from_iterable(map(dict.values, optimizer.state.values())))
            options |= {id(group): _options(optimizer, group) for group in optimizer.param_groups}
        return addresses, [tensor().item() for tensor in self._host_scalars], options


def _extend(references: list[Any], objects: list[Any]) -> None:
    known = {id(reference()) for reference in references}
    references += [weakref.ref(value) for value in objects if id(value) not in known]


def _can_upload_lr(optimizer: Optimizer, group: dict[str, Any]) -> bool:
    reads_device = group.get("capturable") or group.get("fused") or isinstance(optimizer, AdamW)
    return bool(reads_device) and "lr" in group and getattr(group["lr"], "is_cpu", True)


def _options(optimizer: Optimizer, group: dict[str, Any]) -> dict[str, Any]:
    options = group | {"params": len(group["params"]), "param_names": None}
    options["max_grad_norm"] = getattr(optimizer, "max_grad_norm", None)
    if _can_upload_lr(optimizer, group):
        del options["lr"]
    if _IMMUTABLE.issuperset(map(type, options.values())):
        return options
    return {name: _comparable(value) for name, value in options.items()}


def _comparable(value: Any) -> Any:
    if isinstance(value, list):
        return tuple(map(_comparable, value))
    if isinstance(value, Tensor):
        return _comparable(value.tolist()) if value.is_cpu else value.data_ptr()
    return value
