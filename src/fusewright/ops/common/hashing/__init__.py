"""A 32-bit hash: the random bits of dropout and of stochastic rounding, alike on every path."""
