"""Guarded fast path for repeated signatures.

Between PyTorch's own calls our Python runs from cold caches, where each call and attribute lookup costs up
to a microsecond. So each plan gets one generated function that checks its guards and starts the work. Without
it, a loop over a small `ffn` takes 45% longer.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from fusewright.runtime import backend, compat
from fusewright.runtime.codegen import define
from fusewright.runtime.target import TileTooLargeError

Function = Callable[..., Any]

_SOURCE = """
def unguarded({parameters}):
    return call({arguments})

def guarded({parameters}):
    if (
        {guards}
        and (override() or (requested() if variable in environment else "auto")) == backend
        and is_grad_enabled() is grad_enabled
        and not in_forward_ad()
    ):
        try:
            return call({arguments})
        except TileTooLargeError:  # of a variant that the first call did not launch, such as TF32
            pass
    return on_miss({parameters})
"""


def specialize(
    example: tuple[Any, ...], normalized: tuple[Any, ...], call: Function, on_miss: Function
) -> tuple[Function, Function]:
    """Two functions that take an op's arguments, and `call` it with their tensors and `normalized` options.

    The first trusts the arguments to match `example`. The second hands them to `on_miss` unless its guards
    pass: tensors must match in type, shape, strides, dtype, device and `requires_grad`, options in type and
    value, and so must the backend and the state of autograd, autocast and `torch.func`.
    """
    named = {f"arg{i}": arg for i, arg in enumerate(example)}
    tensors = {name: arg for name, arg in named.items() if isinstance(arg, Tensor)}
    options = [name for name in named if name not in tensors]
    guards = [f"({a} is old_{a} or type({a}) is type(old_{a}) and {a} == old_{a})" for a in options]
    source = _SOURCE.format(
        parameters=", ".join(named),
        guards=" and ".join([*guards, f"tensors_match({', '.join(tensors)})"]),
        arguments=", ".join(name if name in tensors else f"new_{name}" for name in named),
    )
    tensors_match = compat.tensor_guard(*tensors.values())
    scope = {
        **{f"old_{name}": named[name] for name in options},
        **{f"new_{name}": value for name, value in zip(named, normalized, strict=True) if name in options},
        "tensors_match": tensors_match,
        "override": backend.current_override,
        "variable": backend.RAW_VARIABLE,
        "environment": compat.raw_environment(),
        "requested": backend.requested_backend,
        "backend": backend.requested_backend(),
        "is_grad_enabled": torch.is_grad_enabled,
        "grad_enabled": torch.is_grad_enabled(),
        "in_forward_ad": compat.in_forward_ad,
        "TileTooLargeError": TileTooLargeError,
        "call": call,
        "on_miss": on_miss,
    }
    define(source, scope)
    return scope["unguarded"], on_miss if tensors_match is None else scope["guarded"]
