"""`capture`: a function, such as a whole training step, replayed from CUDA graphs."""

import functools
import warnings
import weakref
from collections import Counter
from collections.abc import Callable, Hashable
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, ParamSpec, TypeVar

import torch

from fusewright.graphs.graph import Graph, Workspace, refusal
from fusewright.graphs.observer import Observer
from fusewright.graphs.state import StepState
from fusewright.graphs.trees import Signature
from fusewright.runtime import cuda_driver
from fusewright.runtime.backend import can_synchronize, requested_backend

__all__ = ["capture"]

P = ParamSpec("P")
R = TypeVar("R")

MAX_GRAPHS, MAX_SIGNATURES = 32, 256
WARMUP_CALLS = 2  # the first initialises and compiles, and the second is observed
MAX_RESTARTS = 3  # in a row, with no replay between them

_CUDA = torch.device("cuda")
_in_step = ContextVar("fusewright_in_step", default=False)


def capture(fn: Callable[P, R]) -> Callable[P, R]:
    """Wrap `fn`, which takes tensors and may be a whole training step, so that it replays CUDA graphs.

    Each call has the effect of one call of `fn`. On CUDA the first few calls with given shapes run as they
    are, and later ones replay a graph, which runs none of `fn`'s Python. Results are the caller's to keep.
    Elsewhere it just calls `fn`.

    A step that can't be captured raises a `RuntimeError` that says what to change. That call changes no
    weights.
    """
    if not callable(fn):
        raise TypeError(f"capture: fn must be callable, got {type(fn).__name__}")
    step = _Step(fn)

    @functools.wraps(fn, updated=())
    def captured(*args: P.args, **kwargs: P.kwargs) -> R:
        if not torch.cuda.is_initialized() or not can_synchronize(_CUDA) or _in_step.get():
            return fn(*args, **kwargs)
        return step(args, kwargs)

    return captured


@dataclass
class _Entry:
    """What is known of the calls with one signature. `calls` and `graphs` are keyed by `state.modes()`."""

    state: StepState = field(default_factory=StepState)
    calls: Counter[Hashable] = field(default_factory=Counter)
    graphs: dict[Hashable, Graph] = field(default_factory=dict)
    problems: list[str] = field(default_factory=list)
    uses_gpu: bool = True


class _Step:
    def __init__(self, fn: Callable[..., Any]) -> None:
        self._fn, self._restarts, self._has_warned = fn, 0, False
        self._entries: dict[Hashable, _Entry] = {}
        self._trained: set[int] = set()

    @functools.cached_property
    def _stream(self) -> torch.cuda.Stream:
        stream = cuda_driver.acquire_stream(torch.device("cuda", torch.cuda.current_device()))
        weakref.finalize(self, cuda_driver.release_stream, stream)
        return stream

    @functools.cached_property
    def _shared(self) -> Workspace:
        return Workspace(self._stream)

    def __call__(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        signature = Signature((args, kwargs), self._trained)
        key = signature.key, _ambient_modes()
        entry = self._entries.get(key) or self._new_entry(key)
        if not entry.uses_gpu:
            return self._fn(*args, **kwargs)
        if reason := entry.state.stale_reason():
            self._restart(reason)
            entry = self._new_entry(key)
        if graph := entry.graphs.get(modes := entry.state.modes()):
            self._restarts = 0
            return graph.replay(signature.inputs)
        token = _in_step.set(True)
        try:
            return self._without_graph(entry, modes, signature, args, kwargs)
        finally:
            _in_step.reset(token)

    def _without_graph(self, entry: _Entry, modes: Hashable, signature: Signature, *arguments: Any) -> Any:
        call = functools.partial(self._fn, *arguments[0], **arguments[1])
        if sum(len(other.graphs) for other in self._entries.values()) >= MAX_GRAPHS:
            self._warn_of_limit(f"has its {MAX_GRAPHS} graphs")
            return self._eagerly(call)
        if (calls := entry.calls[modes]) < WARMUP_CALLS:
            had_problems = bool(entry.problems)
            result = self._observe(entry, signature, call) if calls else self._eagerly(call)
            if had_problems or not entry.problems:  # a problem seen once may be late initialisation
                entry.calls[modes] += 1
            return result
        try:
            if entry.problems:
                raise refusal(entry.problems[0])
            graph = Graph(self._fn, arguments, signature.inputs, entry.state, self._shared)
        except BaseException:
            self._forget()
            raise
        entry.graphs[modes], self._restarts = graph, 0
        return graph.replay(signature.inputs)

    def _eagerly(self, call: Callable[[], Any]) -> Any:
        """On the capture's stream, because autograd remembers the stream that first saw each parameter."""
        caller = torch.cuda.current_stream(self._stream.device)
        self._stream.wait_stream(caller)
        try:
            with torch.cuda.stream(self._stream), warnings.catch_warnings():
                warnings.filterwarnings("ignore", "This instance was constructed with capturable=True")
                return call()
        finally:
            caller.wait_stream(self._stream)

    def _observe(self, entry: _Entry, signature: Signature, call: Callable[[], Any]) -> Any:
        seen = Observer(self._stream.device)
        result = self._eagerly(lambda: seen.run(call, signature.inputs))
        entry.uses_gpu, entry.problems = bool(seen.devices), seen.problems
        self._trained |= seen.trained
        seen.problems += [f"takes an instance of {kind.__name__}. Pass tensors" for kind in signature.opaque]
        if seen.problems:
            return result
        if entry.state.add(seen):
            if entry.graphs:
                self._drop_graphs()
            entry.calls = Counter({entry.state.modes(): WARMUP_CALLS})
        self._shared.adopt_grads(entry.state)
        return result

    def _new_entry(self, key: Hashable) -> _Entry:
        if len(self._entries) >= MAX_SIGNATURES:
            if any(entry.uses_gpu for entry in self._entries.values()):
                self._warn_of_limit(f"has seen {MAX_SIGNATURES} kinds of arguments")
            self._entries = {key: entry for key, entry in self._entries.items() if entry.graphs}
        entry = self._entries[key] = _Entry()
        return entry

    def _warn_of_limit(self, limit: str) -> None:
        if not self._has_warned:
            self._has_warned = True
            advice = "Pad to fewer shapes, and pass numbers that change as tensors"
            warnings.warn(f"capture: the step {limit}, and runs others uncaptured. {advice}.", stacklevel=5)

    def _restart(self, reason: str) -> None:
        restarts = self._restarts + 1
        self._forget()
        if restarts >= MAX_RESTARTS:
            raise refusal(reason)
        self._restarts = restarts

    def _drop_graphs(self) -> None:
        """All at once, because freeing one frees the cuBLAS workspace that the stream's others use."""
        for entry in self._entries.values():
            entry.graphs.clear()
        self._shared.pool = torch.cuda.graph_pool_handle()

    def _forget(self) -> None:
        self._entries, self._restarts, self._shared = {}, 0, Workspace(self._stream)


def _ambient_modes() -> Hashable:
    autocast = torch.is_autocast_enabled("cuda") and torch.get_autocast_dtype("cuda")
    return autocast, torch.is_grad_enabled(), torch.is_inference_mode_enabled(), requested_backend()
