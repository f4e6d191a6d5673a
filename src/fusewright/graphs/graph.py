"""One CUDA graph of a step, with the copies that make its replay look like a call."""

import contextlib
import gc
import pickle
import random
import traceback
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fusewright.graphs import trees
from fusewright.graphs.observer import instances
from fusewright.graphs.state import StepState
from fusewright.runtime import compat, cuda_driver


def refusal(problem: str) -> RuntimeError:
    return RuntimeError(f"capture: the step {problem}.")


class Workspace:
    """What one function's graphs share. They never run at once, so one memory pool serves them all.

    Any replay overwrites the pool. Gradients that outlive a call therefore have buffers outside it.
    """

    def __init__(self, stream: torch.cuda.Stream) -> None:
        self.stream, self.pool = stream, torch.cuda.graph_pool_handle()
        self.grads: dict[int, Tensor] = {}  # by the id of the parameter

    def adopt_grads(self, state: StepState) -> None:
        for leaf in state.leaves:
            if leaf().grad is not None:
                self.grads.setdefault(id(leaf()), leaf().grad)


class Graph:
    """Constructing it records `fn`, and has no other effect: the device runs nothing until `replay`."""

    def __init__(
        self,
        fn: Callable[..., Any],
        arguments: Any,
        inputs: list[Tensor],
        state: StepState,
        shared: Workspace,
    ) -> None:
        self._graph, self._state = torch.cuda.CUDAGraph(), state
        shared.adopt_grads(state)
        with torch.inference_mode(False):  # inference tensors count no versions
            self._inputs = [_static_copy(x, shared.stream.device) for x in inputs]
            self._lrs = [_DeviceLR(group, shared.stream.device) for group in state.groups_with_host_lr()]
        self._buffers = [x.detach() for x in self._inputs]
        self._input_grads = [x.grad for x in self._inputs]
        statics = dict(zip(map(id, inputs), self._inputs, strict=True))
        args, kwargs = trees.map_tensors(lambda x: statics.get(id(x), x), arguments)
        versions = {id(x): compat.tensor_version(x) for x in (*self._inputs, *[t() for t in state.tensors])}
        attributes, flags = [dict(vars(optimizer)) for optimizer in state.optimizers], state.flags()
        for generator in state.generators:
            if generator.device.type == "cuda":
                self._graph.register_generator_state(generator)

        with _rolled_back(state), _recording(self._graph, shared):
            self._grads_before = [(p, shared.grads[id(p())]) for p in state.leaves if p().grad is not None]
            for leaf, buffer in self._grads_before:
                leaf().grad = buffer
            for lr in self._lrs:
                lr.group["lr"] = lr.tensor
            self._result = trees.map_tensors(Tensor.detach, fn(*args, **kwargs))
            self._grad_changes = _store_grads(state, shared, {id(p()) for p, _ in self._grads_before})
            self._flags = state.flags() if state.flags() != flags else None
            self._attributes = [  # such as `AdamW.grad_norm`
                (optimizer, name, value)
                for optimizer, before in zip(state.optimizers, attributes, strict=True)
                for name, value in vars(optimizer).items()
                if isinstance(value, Tensor) and value is not before.get(name)
            ]
            sets_lr = any(lr.group["lr"] is not lr.tensor for lr in self._lrs)
        if sets_lr:
            raise refusal("sets its optimizer's `lr`. Set it before calling the captured function")

        def is_written(x: Tensor) -> bool:
            return compat.PUBLIC_API_ONLY or compat.tensor_version(x) != versions[id(x)]

        self._written = [tensor for tensor in state.tensors if is_written(tensor())]
        self._written_inputs = [i for i, x in enumerate(self._inputs) if is_written(x)]
        self._differentiable = [i for i, x in enumerate(self._inputs) if x.requires_grad and x.is_leaf]

    def replay(self, inputs: list[Tensor]) -> Any:
        for buffer, grad, x in zip(self._buffers, self._input_grads, inputs, strict=True):
            buffer.copy_(x.detach() if x.requires_grad else x)
            if grad is not None:
                grad.copy_(x.grad)  # type: ignore[arg-type]
        for leaf, buffer in self._grads_before:
            if (grad := leaf().grad) is not buffer:
                buffer.copy_(grad.detach())
                leaf().grad = buffer
        for lr in self._lrs:
            lr.upload()
        self._graph.replay()
        self._apply_effects(inputs)
        return trees.map_tensors(Tensor.clone, self._result)

    def _apply_effects(self, inputs: list[Tensor]) -> None:
        for i in self._written_inputs:
            inputs[i].detach().copy_(self._buffers[i])
        for i in self._differentiable:
            grad, x = self._inputs[i].grad, inputs[i].requires_grad_()
            x.grad = None if grad is None else grad.to(x.device, copy=True)
        for leaf, buffer in self._grad_changes:
            leaf().grad = buffer
        for optimizer, name, value in self._attributes:
            setattr(optimizer, name, value.clone())
        if self._flags:
            self._state.set_flags(self._flags)
        torch.autograd.graph.increment_version([tensor() for tensor in self._written])


class _DeviceLR:
    """A group's learning rate, mirrored on the device."""

    def __init__(self, group: dict[str, Any], device: torch.device) -> None:
        self.group, self.value = group, float(group["lr"])
        self.tensor = torch.full((), self.value, dtype=torch.float32, device=device)

    def upload(self) -> None:
        if (value := float(self.group["lr"])) != self.value:
            self.tensor.fill_(value)
            self.value = value


def _static_copy(x: Tensor, device: torch.device) -> Tensor:
    static = x.detach().to(device, copy=True).requires_grad_(x.requires_grad)
    if x.requires_grad and x.grad is not None:
        static.grad = x.grad.detach().to(device, copy=True)
    return static


def _store_grads(state: StepState, shared: Workspace, had_grad: set[int]) -> list[tuple[Any, Tensor | None]]:
    """Copies the gradients out of the pool, and returns the `.grad`s that a replay must set or clear."""
    after = [(p, None if p().grad is None else shared.grads[id(p())]) for p in state.leaves]
    if moved := [(buffer, p().grad.detach()) for p, buffer in after if p().grad is not buffer]:
        compat.foreach_copy(*zip(*moved, strict=True))
    return [(p, buffer) for p, buffer in after if (buffer is None) == (id(p()) in had_grad)]


@contextlib.contextmanager
def _rolled_back(state: StepState) -> Iterator[None]:
    """Takes back what recording does on the host, so that a failure leaves no half-made step behind."""
    grads, flags, rng = [(leaf(), leaf().grad) for leaf in state.leaves], state.flags(), _host_rng(state)
    groups = [group for optimizer in state.optimizers for group in optimizer.param_groups]
    saved = [(values, dict(values)) for values in (*groups, *map(vars, state.optimizers))]
    try:
        yield
    except BaseException:
        used = {id(tensor()) for tensor in state.tensors}
        for scaler in instances(torch.amp.GradScaler):
            if used.intersection(map(id, vars(scaler).values())):
                scaler.update(scaler.get_scale())  # forgets the step that was under way
        raise
    finally:
        for leaf, grad in grads:
            leaf.grad = grad
        for values, before in saved:
            values.clear()
            values.update(before)
        state.set_flags(flags)
    if _host_rng(state) != rng:
        raise refusal("draws random numbers on the host. Draw them on the GPU, or pass them in as a tensor")


def _host_rng(state: StepState) -> bytes:
    generators = [g for g in (torch.default_generator, *state.generators) if g.device.type == "cpu"]
    states = [generator.get_state().numpy() for generator in generators]
    return pickle.dumps((states, random.getstate(), np.random.get_state()))


@contextlib.contextmanager
def _recording(graph: torch.cuda.CUDAGraph, shared: Workspace) -> Iterator[None]:
    gc.collect()  # freeing some other graph midway would spoil this one
    torch.clear_autocast_cache()  # or casts of the weights would be left out of the graph
    torch.cuda.synchronize()
    torch.cuda.empty_cache()  # the pool can't use cached blocks
    with torch.cuda.stream(shared.stream), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "The CUDA Graph is empty")
        graph.capture_begin(shared.pool, capture_error_mode="thread_local")  # data loaders go on
        try:
            yield
            graph.capture_end()
        except BaseException as error:
            # PyTorch leaves its generator and allocator in capture mode unless a capture ends well.
            cuda_driver.restart_capture()
            with contextlib.suppress(RuntimeError):
                graph.capture_end()
            if isinstance(error, torch.OutOfMemoryError) or not isinstance(error, Exception):
                raise
            raise refusal(_diagnosis(error)) from error
        finally:
            torch.clear_autocast_cache()


def _diagnosis(error: Exception) -> str:
    frames, reason = traceback.extract_tb(error.__traceback__), str(error).partition("\n")[0]
    libraries = str(Path(torch.__file__).parent), str(Path(__file__).parent), contextlib.__file__
    own = [frame for frame in frames if not frame.filename.startswith(libraries)]
    where = f" at `{own[-1].line}` ({own[-1].filename}:{own[-1].lineno})" if own else ""
    if "legacy stream" in reason:
        advice = (
            "A tensor with a `grad_fn`, computed from these weights outside the step, ties their gradients "
            "to another stream. Delete or detach it, or compute it under `torch.no_grad()`"
        )
    elif any(frame.filename.endswith("grad_scaler.py") for frame in frames):
        advice = "GradScaler needs `fw.optim.AdamW` or an optimizer with `fused=True`"
    else:
        advice = (
            "A graph can't wait for the GPU or copy from the host. Move `.item()`, `.cpu()`, printing and "
            "branches on a tensor out of the step, use `torch.where` for boolean indexing, and create "
            "constant tensors beforehand"
        )
    return f"failed to record{where}: {reason.rstrip('.')}. {advice}"
