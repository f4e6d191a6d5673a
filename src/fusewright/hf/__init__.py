"""Fused kernels inside transformers' models."""

from fusewright.hf.patching import PatchReport, patch, unpatch

__all__ = ["PatchReport", "patch", "unpatch"]
