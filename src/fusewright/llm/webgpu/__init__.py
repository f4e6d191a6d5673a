"""The generator on the WebGPU engine."""
