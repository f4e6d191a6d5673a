"""The way in for a call that is like the one before it.

Between PyTorch's own calls our Python runs from cold caches, where each function that it passes through
and each module that it looks into costs up to a microsecond. So a plan gets one function, written out for its
arguments, that asks all there is to ask and then starts the work.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from fusewright.runtime import backend
from fusewright.runtime.allocation import compiled, tensor_guard
from fusewright.runtime.gradients import top_saving_hooks

Function = Callable[..., Any]

_SOURCE = """
def start({given}):
    return {work}

def repeat({given}):
    if (
        {alike}
        and (chosen() or (requested() if variable in environment else "auto")) == backend
        and is_grad_enabled() is grad_enabled
        and forward_ad._current_level < 0
    ):
        return {work}
    return otherwise({given})
"""
# The default stream is never captured, and that is quicker to ask.
_CALL_OR_LIGHT = "(call if saving_hooks(True) or stream(index) and is_capturing() else light)"


def entrances(
    example: tuple[Any, ...], settled: tuple[Any, ...], call: Function, light: Function | None,
    otherwise: Function,
) -> tuple[Function, Function]:  # fmt: skip
    """Two functions that take an op's arguments, and `call` it with their tensors and the `settled` options.

    The first trusts them to be like `example`. The second leaves them to `otherwise` unless it is sure.
    Tensors must match in type, shape, strides, dtype, device and `requires_grad`, and options in type and
    value. So must the backend, and the state of autograd, autocast and `torch.func`.

    `light` stands in for `call`, unless a CUDA graph is being captured or saved tensors are hooked.
    """
    given = {f"arg{i}": arg for i, arg in enumerate(example)}
    tensors = {name: arg for name, arg in given.items() if isinstance(arg, Tensor)}
    options = [name for name in given if name not in tensors]
    tests = [f"({a} is old_{a} or type({a}) is type(old_{a}) and {a} == old_{a})" for a in options]
    passed = ", ".join(name if name in tensors else f"new_{name}" for name in given)
    source = _SOURCE.format(
        given=", ".join(given),
        alike=" and ".join([*tests, f"guard({', '.join(tensors)})"]),
        work=f"{'call' if light is None else _CALL_OR_LIGHT}({passed})",
    )
    scope: dict[str, Any] = {
        **{f"old_{name}": given[name] for name in options},
        **{f"new_{name}": value for name, value in zip(given, settled, strict=True) if name in options},
        "guard": tensor_guard(*tensors.values()),
        "chosen": backend.chosen,
        "variable": backend.RAW_VARIABLE,
        "environment": backend.raw_environment(),
        "requested": backend.requested_backend,
        "backend": backend.requested_backend(),
        "is_grad_enabled": torch.is_grad_enabled,
        "grad_enabled": torch.is_grad_enabled(),
        "forward_ad": forward_ad,
        "call": call,
        "otherwise": otherwise,
    }
    if light is not None:
        scope |= {
            "light": light,
            "saving_hooks": top_saving_hooks,
            "stream": torch._C._cuda_getCurrentRawStream,
            "index": example[0].get_device(),
            "is_capturing": torch._C._cuda_isCurrentStreamCapturing,
        }
    exec(compiled(source, "exec"), scope)
    return scope["start"], scope["repeat"]
