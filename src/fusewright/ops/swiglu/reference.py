import torch.nn.functional as F
from torch import Tensor

from fusewright.runtime.layout import upcast_all


def swiglu(gate: Tensor, up: Tensor) -> Tensor:
    return F.silu(gate) * up


def gradients(grad: Tensor, gate: Tensor, up: Tensor) -> tuple[Tensor, Tensor]:
    dtype = gate.dtype
    grad, gate, up = upcast_all(grad, gate, up)
    sig = gate.sigmoid()
    return (grad * up * sig * (1 + gate * (1 - sig))).to(dtype), (grad * gate * sig).to(dtype)
