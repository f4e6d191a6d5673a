"""Compute kernels in WGSL, for GPUs without CUDA. wgpu is imported when the first engine is made."""

from fusewright.webgpu.adapters import Adapter, NoAdapterError, adapters
from fusewright.webgpu.engine import ComputeEngine
from fusewright.webgpu.queue import Plan
from fusewright.webgpu.tape import Tape
from fusewright.webgpu.tensor import Tensor

__all__ = ["Adapter", "ComputeEngine", "NoAdapterError", "Plan", "Tape", "Tensor", "adapters"]
