"""Code that several ops, and the generator, build on."""
