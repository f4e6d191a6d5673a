"""Modules over the ops."""

from fusewright.nn.ffn import FusedFFN
from fusewright.nn.fourier import Derivatives, FourierFeatures, FourierMLP
from fusewright.nn.hyper_connections import HyperConnection, StreamMix, expand_streams, reduce_streams

__all__ = [
    "Derivatives",
    "FourierFeatures",
    "FourierMLP",
    "FusedFFN",
    "HyperConnection",
    "StreamMix",
    "expand_streams",
    "reduce_streams",
]
