"""`check` and `bench` for the WebGPU engine."""
