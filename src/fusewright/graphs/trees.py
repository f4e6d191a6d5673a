"""Nested arguments and results: tuples, lists, mappings and dataclasses."""

import copy
import dataclasses
import enum
import numbers
import weakref
from collections.abc import Callable, Container, Iterable, MutableMapping
from typing import Any

import torch
from torch import Tensor, nn

CONSTANTS = (type(None), numbers.Number, str, bytes, range, enum.Enum, torch.dtype, torch.device)


def _items(node: Any) -> Iterable[tuple[Any, Any]] | None:
    """A container's children with their keys, or None for a leaf."""
    if isinstance(node, (tuple, list)):
        return enumerate(node)
    if isinstance(node, (dict, MutableMapping)):
        return node.items()
    if dataclasses.is_dataclass(node) and not callable(node):
        return [(field.name, getattr(node, field.name)) for field in dataclasses.fields(node)]
    return None


def leaves(node: Any) -> list[Any]:
    if isinstance(node, Tensor) or (items := _items(node)) is None:
        return [node]
    return [leaf for _, child in items for leaf in leaves(child)]


def tensors(node: Any) -> list[Tensor]:
    return [leaf for leaf in leaves(node) if isinstance(leaf, Tensor)]


def map_tensors(function: Callable[[Tensor], Any], node: Any) -> Any:
    """A copy of the containers, of the same types, with `function` applied to each tensor."""
    if isinstance(node, Tensor):
        return function(node)
    if (items := _items(node)) is None:
        return node
    children = {key: map_tensors(function, child) for key, child in items}
    if isinstance(node, (tuple, list)):
        return getattr(node, "_make", type(node))([*children.values()])
    result = copy.copy(node)
    assign: Any = type(node).__setitem__ if isinstance(node, MutableMapping) else object.__setattr__
    for key, child in children.items():
        assign(result, key, child)
    return result


class Signature:
    """What a graph is specialised on: the structure, each tensor's metadata, and the other leaves.

    Parameters, the tensors whose ids are in `trained`, and other objects count by identity.
    """

    def __init__(self, arguments: Any, trained: Container[int]) -> None:
        self.inputs: list[Tensor] = []  # the distinct tensors that a replay copies in
        self.opaque: list[type] = []  # of the leaves that can be told apart neither by value nor by identity
        self._trained = trained
        self._positions: dict[int, int] = {}
        self.key = self._describe(arguments)

    def _describe(self, node: Any) -> Any:
        if isinstance(node, Tensor):
            if isinstance(node, nn.Parameter) or id(node) in self._trained:
                return weakref.ref(node)
            position = self._positions.setdefault(id(node), len(self.inputs))
            if position == len(self.inputs):
                self.inputs.append(node)
            has_grad = node.requires_grad and node.is_leaf and node.grad is not None
            return position, node.shape, node.dtype, node.device, node.requires_grad, node.is_leaf, has_grad
        if (items := _items(node)) is not None:
            return type(node), *[(key, self._describe(child)) for key, child in items]
        if isinstance(node, CONSTANTS):
            return type(node), node
        try:
            hash(reference := weakref.ref(node))
        except TypeError:
            self.opaque.append(type(node))
            return type(node)
        return reference
