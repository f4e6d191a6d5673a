"""WGSL shaders on a `ComputeEngine`: prefill, and the decode step as one recorded plan."""
