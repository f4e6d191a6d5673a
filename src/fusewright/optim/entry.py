"""What the reference and the fused step are given for each parameter."""

from typing import Any, NamedTuple

import torch
from torch import Tensor


class ParamEntry(NamedTuple):
    param: Tensor
    grad: Tensor
    exp_avg: Tensor
    exp_avg_sq: Tensor
    step: Tensor
    param_index: int  # among all the optimizer's parameters; it seeds the stochastic rounding
    group: dict[str, Any]

    def dtypes(self) -> tuple[torch.dtype, ...]:
        return self.param.dtype, self.grad.dtype, self.exp_avg.dtype, self.exp_avg_sq.dtype
