"""Patches transformers models to run on the fused kernels."""

from fusewright.hf.patching import PatchReport, patch, unpatch

__all__ = ["PatchReport", "patch", "unpatch"]
