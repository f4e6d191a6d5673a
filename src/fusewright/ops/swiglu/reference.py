import torch.nn.functional as F
from torch import Tensor

from fusewright.runtime.layout import upcast_all


def swiglu(gate: Tensor, up: Tensor) -> Tensor:
    return F.silu(gate) * up


def gradients(*args: Tensor) -> tuple[Tensor, Tensor]:
    (grad, gate, up), dtype = upcast_all(*args), args[1].dtype
    share = gate.sigmoid()
    return (grad * up * share * (1 + gate * (1 - share))).to(dtype), (grad * gate * share).to(dtype)
