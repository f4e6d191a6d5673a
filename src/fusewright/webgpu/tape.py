"""Reverse-mode differentiation: a tape records the engine's calls, then runs their backward methods.

A tensor is always a whole buffer, so the tape follows storages, and views need no backward pass. Every write
advances a storage's version, which is how the tape tells that a tensor was overwritten.
"""

import contextlib
import functools
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar, cast

from fusewright.runtime.checks import Checks
from fusewright.webgpu.core import Core, Tensors
from fusewright.webgpu.memory import Storage
from fusewright.webgpu.ops.elementwise import Operand, add, check_operand, pointwise
from fusewright.webgpu.rules import RULES, Call, Rule
from fusewright.webgpu.tensor import FLOATS, Tensor

Params = Tensor | Iterable[Tensor] | Mapping[Any, Tensor]
Method = TypeVar("Method", bound=Callable[..., Any])


@dataclass(eq=False)
class _Value:
    """One version of a storage that depends on the parameters."""

    version: int
    obstacle: str | None = None  # why no gradient can pass through it
    grad: Tensor | None = None


class _Node(NamedTuple):
    rule: Rule
    call: Call
    inputs: dict[str, _Value]  # by argument
    outputs: list[_Value]
    saved: dict[Storage | None, tuple[str, int]]  # the name and version of what the backward pass may read


class Tape:
    """Records what one thread computes from some parameters, for autograd. Made by `ComputeEngine.tape`."""

    def __init__(self, engine: Core, params: Params) -> None:
        self._engine = engine
        self._layout = type(params)
        if not isinstance(params, Mapping):
            params = dict(enumerate(params if isinstance(params, Iterable) else [params]))
        if not params:
            Checks("tape").fail("params", "hold at least one tensor", "none")
        for key, param in params.items():
            engine.check("tape", f"params[{key!r}]", param)
        self._params = dict(params)
        self._values = {param.storage: _Value(param.version) for param in params.values()}
        self._leaves = dict(self._values)
        self._nodes: list[_Node] = []
        self._has_run_backward = False
        self._method: str | None = None  # the running method that has no backward pass
        self._node: _Node | None = None  # the one whose backward pass is running
        self._plan = engine.queue.current_plan()

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        """Stop recording inside a `with` block, as `torch.no_grad` does: its results are constants."""
        with self._engine.queue.observed(None):
            yield

    def backward(self, loss: Tensor, grad_out: Operand | None = None, *, allow_unused: bool = False) -> Any:
        """Return the float32 gradients of `loss`, arranged as the parameters were: alone, a list or a dict.

        It may be called once, inside the tape's block or after it.

        Args:
            grad_out: the gradient of `loss`, as a number or a tensor. By default 1, for a single element.
            allow_unused: give None for a parameter that `loss` does not depend on, and not an error.
        """
        engine = self._engine
        engine.check("backward", "loss", loss)
        if grad_out is None and loss.size != 1:
            Checks("backward").fail("loss", "have one element, unless grad_out is given", list(loss.shape))
        grad_out = 1.0 if grad_out is None else grad_out
        check_operand(engine, "backward", "grad_out", grad_out, loss.shape)
        if self._has_run_backward:
            raise RuntimeError("backward: it has already run on this tape; add the losses, or open another")
        if engine.queue.current_plan() is not self._plan:
            raise RuntimeError("backward: it must be recorded in the same plan as its tape, or both in none")
        if engine.queue.thread.observer not in (self, None):
            raise RuntimeError("backward: another tape is open, and there are no second derivatives")
        if (root := self._value_of(loss)) is None:
            raise RuntimeError("backward: the loss was not computed from the parameters inside this tape")
        self._has_run_backward = True
        self._values.clear()
        with engine.queue.observed(self):
            self._accumulate(root, pointwise(engine, "mul", loss.shape, grad_out, 1.0))
            while self._nodes:  # each frees its tensors as it goes
                self._propagate(self._nodes.pop())
        return self._collect(allow_unused)

    def apply(self, method: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Run a method, and record it if it depends on the parameters. Low level: the engine calls it."""
        if (rule := RULES.get(method)) is None or self._has_run_backward:
            self._method = method.__name__
            try:
                return method(self._engine, *args, **kwargs)
            finally:
                self._method = None
        call = Call.of(method, self._engine, args, kwargs)
        tensors = {name: x for name, x in call.arguments.items() if isinstance(x, Tensor)}
        inputs = {name: value for name, x in tensors.items() if (value := self._value_of(x))}
        saved = {part.storage: (name, part.version) for name, x in tensors.items() for _, part in x.pieces()}
        with self.paused():
            returned = rule.forward(call)
        for result in call.results:
            self._values.pop(result.storage, None)
        if inputs:
            outputs = [_Value(result.version) for result in call.results]
            self._values |= zip([result.storage for result in call.results], outputs, strict=True)
            if rule.reads_result:
                saved |= {result.storage: ("result", result.version) for result in call.results}
            self._nodes.append(_Node(rule, call, inputs, outputs, saved))
        return returned

    def observe(self, shader: str, reads: Tensors, writes: Tensors) -> None:
        """Check a dispatch that no backward rule covers. Low level: the engine calls it.

        It also sees each dispatch of the backward pass, to catch one that reads an overwritten tensor.
        """
        if (node := self._node) is not None:
            for tensor in filter(None, reads.values()):
                name, version = node.saved.get(tensor.storage, ("", tensor.version))
                if version != tensor.version:
                    raise RuntimeError(
                        f"backward: {node.call.name} needs its {name}, {list(tensor.shape)}, which has been"
                        " overwritten; write to another tensor, or after backward"
                    )
        elif any(x.storage in self._values for x in (*reads.values(), *writes.values()) if x):
            obstacle = f"{self._method or f'the shader {shader}'}, which has no backward pass"
            for tensor in filter(None, writes.values()):
                if tensor.dtype in FLOATS:
                    self._values[tensor.storage] = _Value(tensor.version, obstacle)

    def _value_of(self, tensor: Tensor) -> _Value | None:
        value = self._values.get(tensor.storage)
        if value is None or value.version == tensor.version:
            return value
        return _Value(
            tensor.version, f"a tensor of shape {list(tensor.shape)} that was overwritten off the tape"
        )

    def _accumulate(self, value: _Value, grad: Tensor) -> None:
        if value.obstacle:
            raise RuntimeError(
                f"backward: the loss depends on the parameters through {value.obstacle}; to treat a result"
                " as a constant, compute it in a new tensor under tape.paused()"
            )
        value.grad = grad if value.grad is None else add(self._engine, value.grad.reshape(grad.shape), grad)

    def _propagate(self, node: _Node) -> None:
        if not any(value.grad for value in node.outputs):
            return
        grad_outs = [
            value.grad and value.grad.reshape(result.shape)
            for value, result in zip(node.outputs, node.call.results, strict=True)
        ]
        self._node = node
        try:
            grads = node.rule.backward(node.call, grad_outs, node.inputs.keys())
        finally:
            self._node = None
        for name, value in node.inputs.items():
            self._accumulate(value, grads[name])

    def _collect(self, allow_unused: bool) -> Any:
        grads = {}
        for key, param in self._params.items():
            grad = self._leaves[param.storage].grad
            if grad is None and not allow_unused:
                raise RuntimeError(
                    f"backward: the loss does not depend on params[{key!r}]; allow_unused=True gives None"
                )
            grads[key] = grad and grad.reshape(param.shape)
        self._leaves.clear()
        if issubclass(self._layout, Mapping):
            return grads
        return grads[0] if issubclass(self._layout, Tensor) else list(grads.values())


@contextlib.contextmanager
def tape(self: Core, params: Params) -> Iterator[Tape]:
    """Open a `Tape`: `with engine.tape(params) as tape:` records the calls inside, for `tape.backward`.

    `params` is a tensor, or a list or dict of them. Every other tensor is a constant.
    """
    if self.queue.thread.observer is not None:
        raise RuntimeError("tape: another tape is open, and there are no second derivatives")
    with self.queue.observed(opened := Tape(self, params)):
        yield opened


def taped(method: Method) -> Method:
    """Make a method known to an open tape: by its rule, or else by its name, for the error."""

    @functools.wraps(method)
    def call(self: Core, *args: Any, **kwargs: Any) -> Any:
        if (observer := self.queue.thread.observer) is None:
            return method(self, *args, **kwargs)
        return observer.apply(method, args, kwargs)

    return cast(Method, call)
