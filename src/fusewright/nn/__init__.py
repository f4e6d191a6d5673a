"""Modules over the ops."""

from fusewright.nn.ffn import FusedFFN

__all__ = ["FusedFFN"]
