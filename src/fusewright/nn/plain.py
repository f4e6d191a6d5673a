"""Whether a module may be fused away: only if calling it would do nothing that the fusion does not."""

from typing import Any

from torch import Tensor, nn
from torch.nn.modules import module as everywhere


def is_hooked(module: nn.Module) -> bool:
    own = module.__dict__
    return bool(
        own["_forward_hooks"]
        or own["_forward_pre_hooks"]
        or own["_backward_hooks"]
        or own["_backward_pre_hooks"]
        or everywhere._global_forward_hooks
        or everywhere._global_forward_pre_hooks
        or everywhere._global_backward_hooks
        or everywhere._global_backward_pre_hooks
    )


def is_plain_linear(layer: Any) -> bool:
    """Whether calling it would be `F.linear` with its own parameters, and no more."""
    own = layer.__dict__
    return (
        type(layer) is nn.Linear
        and "forward" not in own
        and "weight" in own["_parameters"]
        and not is_hooked(layer)
    )


def is_dense_linear(layer: Any) -> bool:
    """Plain, with a weight that is neither quantised nor sharded."""
    return is_plain_linear(layer) and type(layer.weight) in (nn.Parameter, Tensor)
