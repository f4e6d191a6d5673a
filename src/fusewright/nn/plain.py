"""Whether a module may be fused away: only if calling it would do nothing that the fusion does not."""

from typing import Any

from torch import Tensor, nn

from fusewright.runtime.compat import may_be_hooked, own_parameters


def is_plain_linear(layer: Any) -> bool:
    """Whether calling it would be `F.linear` with its own parameters, and no more."""
    return (
        type(layer) is nn.Linear
        and "forward" not in layer.__dict__
        and "weight" in own_parameters(layer)
        and not may_be_hooked(layer)
    )


def is_dense_linear(layer: Any) -> bool:
    """Plain, with a weight that is neither quantised nor sharded."""
    return is_plain_linear(layer) and type(layer.weight) in (nn.Parameter, Tensor)
