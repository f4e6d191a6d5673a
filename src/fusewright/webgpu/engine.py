from fusewright.webgpu.attention import Attention
from fusewright.webgpu.losses import Losses
from fusewright.webgpu.products import Products
from fusewright.webgpu.quantized import Quantized
from fusewright.webgpu.updates import Updates


class ComputeEngine(Attention, Products, Quantized, Losses, Updates):
    """Tensors and kernels on one WebGPU adapter. Threads may share an engine.

    Methods check their arguments, queue their work and return at once; only reading a tensor waits.
    Float inputs may be float32, float16 or bfloat16. Sums and results are float32.

    Args:
        adapter: part of an adapter's name. By default `FUSEWRIGHT_WEBGPU_ADAPTER`, or else the best one.
        baseline: use no optional feature, and only WebGPU's default limits.
    """

    def __repr__(self) -> str:
        return f"ComputeEngine({self.adapter})"
