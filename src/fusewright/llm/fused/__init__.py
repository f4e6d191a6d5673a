"""The generator on Triton kernels: the prompt path, and the decode step as one CUDA graph."""
