"""Optimizers."""

from fusewright.optim.adamw import AdamW

__all__ = ["AdamW"]
