"""Counter-based random bits for dropout and stochastic rounding, identical in the kernels and in PyTorch."""
