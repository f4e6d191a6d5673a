"""Checks that a fusion may bypass a module, because calling it would have no other effect."""

from typing import Any

from torch import Tensor, nn

from fusewright.runtime.compat import may_be_hooked, own_parameters


def is_plain_linear(layer: Any) -> bool:
    """Whether calling it is exactly `F.linear` on its own parameters: no subclass, wrapper or hook."""
    return (
        type(layer) is nn.Linear
        and "forward" not in layer.__dict__
        and "weight" in own_parameters(layer)
        and not may_be_hooked(layer)
    )


def is_dense_linear(layer: Any) -> bool:
    """A plain linear whose weight is neither quantised nor sharded."""
    return dense_parameters(layer) is not None


def dense_parameters(layer: Any) -> tuple[Tensor, Tensor | None] | None:
    """The weight and bias of a dense linear. It avoids `Module.__getattr__`, which takes a microsecond."""
    if not is_plain_linear(layer):
        return None
    parameters = own_parameters(layer)
    if type(weight := parameters["weight"]) not in (nn.Parameter, Tensor):
        return None
    return weight, parameters["bias"] if "bias" in parameters else layer.bias
