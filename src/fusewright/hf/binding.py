"""Overrides the `forward` of one module instance, and restores it.

The module's class, parameters and hooks are not touched. A deep copy of a patched module is patched too.
"""

import functools
import inspect
from collections.abc import Callable
from types import MethodType
from typing import Any

from torch import nn

from fusewright.runtime.compat import REPLICATE_METHOD, may_be_hooked

# Takes the module and its arguments. It returns NotImplemented to fall back to the class's forward.
Forward = Callable[..., Any]

_SETTINGS = "_fusewright"
# The methods of a transformers model that reset the `forward` of each layer for which the Hub has a kernel.
_KERNELIZERS = ("set_use_kernels", "reset_kernels")


def bind(module: nn.Module, module_class: Any, fused: Forward, settings: dict[str, Any]) -> None:
    """Install `fused` as the `forward`, with the signature of `module_class.forward`."""
    attributes = module.__dict__
    if not _is_wrapped(module):
        attributes["forward"] = MethodType(_make_forward(module_class, fused), module)
    attributes[REPLICATE_METHOD] = MethodType(_replicate_for_data_parallel, module)
    attributes[_SETTINGS] = {**settings, "arguments": forward_arg_names(module_class)}


def unbind(module: nn.Module) -> None:
    """A wrapper added around our `forward` stays in place, and then reaches the class's `forward`."""
    if _has_our_forward(module):
        del module.__dict__["forward"]
    for name in _KERNELIZERS:
        module.__dict__.pop(name, None)
    if module.__dict__.pop(_SETTINGS, None) is not None:
        module.__dict__.pop(REPLICATE_METHOD, None)


def keep_bindings(model: nn.Module) -> None:
    """With the `kernels` package, every `train()` and `eval()` would else unpatch the norms."""
    for name in _KERNELIZERS:
        if hasattr(type(model), name):
            model.__dict__[name] = MethodType(_make_kernelizer(name), model)


def settings_of(module: nn.Module) -> Any:
    """None unless the module is patched."""
    return module.__dict__.get(_SETTINGS)


def can_bypass(module: nn.Module) -> bool:
    """Whether calling the module runs our `forward` and nothing else: no wrapper, and no hook."""
    return _SETTINGS in module.__dict__ and _has_our_forward(module) and not may_be_hooked(module)


def is_intercepted(module: nn.Module) -> bool:
    """Whether a hook or a wrapper may run when the module is called."""
    return may_be_hooked(module) or ("forward" in module.__dict__ and _is_wrapped(module))


def only_argument(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Of a `forward` that takes one, by position or by a name that differs between families."""
    (argument,) = *args, *kwargs.values()
    return argument


def named_arguments(
    settings: dict[str, Any], args: tuple[Any, ...], kwargs: dict[str, Any]
) -> dict[str, Any]:
    """All the arguments of a call of `forward`, by name."""
    return {**dict(zip(settings["arguments"], args, strict=False)), **kwargs}


def forward_arg_names(module_class: type[nn.Module]) -> tuple[str, ...]:
    """The parameter names of its `forward`, without `self` and `**kwargs`."""
    parameters = list(inspect.signature(module_class.forward).parameters.values())[1:]
    return tuple(parameter.name for parameter in parameters if parameter.kind != parameter.VAR_KEYWORD)


def has_foreign_forward(module: nn.Module) -> bool:
    """Whether something else replaced the instance's `forward` before it was patched."""
    return _is_wrapped(module) and _SETTINGS not in module.__dict__


def _is_wrapped(module: nn.Module) -> bool:
    # Pickle stores a method by name, so an unpickled module has its class's `forward` bound to it.
    forward = module.__dict__.get("forward")
    is_default = forward is None or getattr(forward, "__func__", None) is type(module).forward
    is_hub_kernel = isinstance(forward, MethodType) and "_kernel_repo" in module.__dict__  # on by default
    return not is_default and not is_hub_kernel and not _has_our_forward(module)


def _has_our_forward(module: nn.Module) -> bool:
    forward = module.__dict__.get("forward")
    return isinstance(forward, MethodType) and getattr(forward.__func__, "fused_as", None) is forward.__func__


@functools.cache
def _make_forward(module_class: Any, fused: Forward) -> Callable[..., Any]:
    def forward(self: nn.Module, *args: Any, **kwargs: Any) -> Any:
        result = fused(self, *args, **kwargs) if _SETTINGS in self.__dict__ else NotImplemented
        return type(self).forward(self, *args, **kwargs) if result is NotImplemented else result

    # A separate code object, because torch.compile's recompile limit is per code object.
    forward.__code__ = forward.__code__.replace()
    forward.__signature__ = inspect.signature(module_class.forward)  # type: ignore[attr-defined]  # Trainer reads it
    forward.fused_as = forward  # type: ignore[attr-defined]  # a plain flag would be copied by `wraps`
    return forward


def _make_kernelizer(name: str) -> Callable[..., Any]:
    def kernelize(self: nn.Module, *args: Any, **kwargs: Any) -> Any:
        forwards = {module: module.forward for module in self.modules() if _has_our_forward(module)}
        try:
            return getattr(type(self), name)(self, *args, **kwargs)
        finally:
            for module, forward in forwards.items():
                module.__dict__["forward"] = forward

    kernelize.__name__ = name  # by which pickle finds the class's method
    return kernelize


def _replicate_for_data_parallel(self: nn.Module) -> nn.Module:
    """`nn.DataParallel` copies a module's attributes, so its methods would still be bound to the original."""
    replica = getattr(type(self), REPLICATE_METHOD)(self)
    del replica.__dict__[REPLICATE_METHOD]
    if isinstance(forward := self.__dict__.get("forward"), MethodType):
        replica.__dict__["forward"] = MethodType(forward.__func__, replica)
    return replica
