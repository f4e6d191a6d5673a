"""`torch.nn` modules built on the ops."""

from fusewright.nn.derivatives import Derivatives
from fusewright.nn.ffn import FusedFFN
from fusewright.nn.fourier import FourierFeatures, FourierMLP
from fusewright.nn.hyper_connections import HyperConnection, StreamMix, expand_streams, reduce_streams
from fusewright.nn.training import CrossEntropyLoss, LinearCrossEntropyLoss, RMSNorm

__all__ = [
    "CrossEntropyLoss",
    "Derivatives",
    "FourierFeatures",
    "FourierMLP",
    "FusedFFN",
    "HyperConnection",
    "LinearCrossEntropyLoss",
    "RMSNorm",
    "StreamMix",
    "expand_streams",
    "reduce_streams",
]
