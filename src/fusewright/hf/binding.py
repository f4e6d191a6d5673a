"""Giving one module instance another `forward`, and taking it away again.

The module's class, parameters and hooks are not touched. A copy of the module is patched as it is.
"""

import functools
import inspect
from collections.abc import Callable
from types import MethodType
from typing import Any

from torch import nn

from fusewright.runtime.compat import REPLICATE_METHOD

# Takes the module and its arguments. It may return NotImplemented, to leave this call to the class.
Forward = Callable[..., Any]

_SETTINGS = "_fusewright"


def bind(module: nn.Module, owner: Any, fused: Forward, settings: dict[str, Any]) -> None:
    """`owner` is the class whose signature it takes."""
    own = module.__dict__
    if not _is_wrapped(module):
        own["forward"] = MethodType(_method(owner, fused), module)
    own[REPLICATE_METHOD] = MethodType(_replicate_for_data_parallel, module)
    own[_SETTINGS] = settings


def unbind(module: nn.Module) -> None:
    """If something has wrapped our `forward` since, the wrapper stays, and reaches the class's own."""
    if _has_our_forward(module):
        del module.__dict__["forward"]
    if module.__dict__.pop(_SETTINGS, None) is not None:
        module.__dict__.pop(REPLICATE_METHOD, None)


def settings_of(module: nn.Module) -> Any:
    """None unless the module is patched."""
    return module.__dict__.get(_SETTINGS)


def is_bound(module: nn.Module) -> bool:
    """Whether calling the module's `forward` would run ours and nothing else."""
    return _SETTINGS in module.__dict__ and _has_our_forward(module)


def is_foreign(module: nn.Module) -> bool:
    """Whether the instance has a `forward` that neither is ours nor was wrapped around ours."""
    return _is_wrapped(module) and _SETTINGS not in module.__dict__


def _is_wrapped(module: nn.Module) -> bool:
    # Pickle stores a method by name, so a patched module comes back with its class's own bound to it.
    forward = module.__dict__.get("forward")
    own = forward is None or getattr(forward, "__func__", None) is type(module).forward
    return not own and not _has_our_forward(module)


def _has_our_forward(module: nn.Module) -> bool:
    forward = module.__dict__.get("forward")
    return isinstance(forward, MethodType) and getattr(forward.__func__, "fused_as", None) is forward.__func__


@functools.cache
def _method(owner: Any, fused: Forward) -> Callable[..., Any]:
    def forward(self: nn.Module, *args: Any, **kwargs: Any) -> Any:
        result = fused(self, *args, **kwargs) if _SETTINGS in self.__dict__ else NotImplemented
        return type(self).forward(self, *args, **kwargs) if result is NotImplemented else result

    # Its own code object, because torch.compile limits how often it compiles each.
    forward.__code__ = forward.__code__.replace()
    forward.__signature__ = inspect.signature(owner.forward)  # type: ignore[attr-defined]  # Trainer reads it
    forward.fused_as = forward  # type: ignore[attr-defined]  # `wraps` would copy a flag, but not this identity
    return forward


def _replicate_for_data_parallel(self: nn.Module) -> nn.Module:
    """`nn.DataParallel` copies a module's attributes, so its methods would still be bound to the original."""
    replica = getattr(type(self), REPLICATE_METHOD)(self)
    del replica.__dict__[REPLICATE_METHOD]
    if isinstance(forward := self.__dict__.get("forward"), MethodType):
        replica.__dict__["forward"] = MethodType(forward.__func__, replica)
    return replica
