"""Plain PyTorch: the definition, and the CPU path."""
