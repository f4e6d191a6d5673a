"""Code shared by several ops and the generator."""
