"""Drop-in replacements for PyTorch's norm and loss modules."""

import torch
from torch import Tensor, nn

from fusewright.nn.plain import is_dense_linear
from fusewright.ops.cross_entropy import cross_entropy
from fusewright.ops.cross_entropy.checks import check_options
from fusewright.ops.linear_cross_entropy import linear_cross_entropy
from fusewright.ops.rms_norm import rms_norm
from fusewright.runtime.checks import Checks


class RMSNorm(nn.RMSNorm):
    """A fused drop-in for `torch.nn.RMSNorm`. The result has the input's dtype, even under autocast."""

    def forward(self, x: Tensor) -> Tensor:
        """Normalise `x` over its last dimensions, which must be `normalized_shape`."""
        shape, weight, checks = tuple(self.normalized_shape), self.weight, Checks("RMSNorm")
        checks.float_tensor("x", x)
        if x.shape[-len(shape) :] != shape:
            checks.fail("x", f"have shape [..., {', '.join(map(str, shape))}]", list(x.shape))
        eps = torch.finfo(torch.promote_types(x.dtype, torch.float32)).eps if self.eps is None else self.eps
        if len(shape) == 1:
            return rms_norm(x, weight, eps)
        return rms_norm(x.flatten(-len(shape)), None if weight is None else weight.flatten(), eps).view(
            x.shape
        )


class CrossEntropyLoss(nn.CrossEntropyLoss):
    """A fused drop-in for `torch.nn.CrossEntropyLoss`, with classes on dimension 1 and a float32 result.

    With every label ignored the mean is 0. Class weights and soft targets fall back to PyTorch.
    """

    def forward(self, input: Tensor, target: Tensor) -> Tensor:
        """Return the loss of the logits `input` for the labels `target`."""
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


class LinearCrossEntropyLoss(nn.Module):
    """An output layer, `linear`, fused with its cross-entropy loss, so that not all logits are stored.

    If `linear` is hooked or wrapped, as by LoRA, it is called as a module, which materialises the logits.
    """

    def __init__(
        self,
        in_features: int,
        num_classes: int,
        *,
        bias: bool = False,
        reduction: str = "mean",
        ignore_index: int | None = None,
        label_smoothing: float = 0.0,
        softcap: float | None = None,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        checks = Checks("LinearCrossEntropyLoss")
        checks.integer("in_features", in_features, 1)
        checks.integer("num_classes", num_classes, 1)
        self.ignore_index = -100 if ignore_index is None else ignore_index
        self.reduction, self.label_smoothing, self.softcap = reduction, label_smoothing, softcap
        check_options(checks, self.ignore_index, reduction, label_smoothing, softcap)
        self.linear = nn.Linear(in_features, num_classes, bias, device, dtype)

    def forward(self, input: Tensor, target: Tensor) -> Tensor:
        """Return the loss of `linear(input)`, for `input[..., in_features]` and the labels `target[...]`."""
        names, head = ("ignore_index", "reduction", "label_smoothing", "softcap"), self.linear
        options = {name: getattr(self, name) for name in names}
        if is_dense_linear(head):
            return linear_cross_entropy(input, head.weight, target, linear_bias=head.bias, **options)
        return cross_entropy(head(input), target, **options)
