"""Drop-in replacements for PyTorch's norm and loss modules."""

import torch
from torch import Tensor, nn

from fusewright.ops.cross_entropy import cross_entropy
from fusewright.ops.rms_norm import rms_norm
from fusewright.runtime.checks import Checks


class RMSNorm(nn.RMSNorm):
    """`nn.RMSNorm` on `rms_norm`. The result has the input's dtype, even under autocast."""

    def forward(self, x: Tensor) -> Tensor:
        shape, weight, checks = tuple(self.normalized_shape), self.weight, Checks("RMSNorm")
        checks.floats("x", x)
        if x.shape[-len(shape) :] != shape:
            checks.fail("x", f"have shape [..., {', '.join(map(str, shape))}]", list(x.shape))
        eps = torch.finfo(torch.promote_types(x.dtype, torch.float32)).eps if self.eps is None else self.eps
        if len(shape) == 1:
            return rms_norm(x, weight, eps)
        return rms_norm(x.flatten(-len(shape)), None if weight is None else weight.flatten(), eps).view(
            x.shape
        )


class CrossEntropyLoss(nn.CrossEntropyLoss):
    """`nn.CrossEntropyLoss` on `cross_entropy`, so with classes on dimension 1, and a float32 result.

    With every label ignored the mean is 0. Class weights and soft targets are left to PyTorch.
    """

    def forward(self, input: Tensor, target: Tensor) -> Tensor:
        if self.weight is not None or not isinstance(target, Tensor) or target.is_floating_point():
            return super().forward(input, target)
        logits = input.movedim(1, -1) if isinstance(input, Tensor) and input.ndim > 2 else input
        return cross_entropy(
            logits,
            target,
            ignore_index=self.ignore_index,
            reduction=self.reduction,
            label_smoothing=self.label_smoothing,
        )
