"""Triton kernels: prefill, and the decode step as one CUDA graph."""
