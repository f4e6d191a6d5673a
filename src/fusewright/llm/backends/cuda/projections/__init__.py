"""The one place that picks a projection kernel, by phase, weight format and number of rows.

| phase   | rows      | dense weights                 | quantised weights                       |
|---------|-----------|-------------------------------|-----------------------------------------|
| decode  | 1         | GEMV, with the RMS norm fused | GEMV, with the RMS norm fused           |
| decode  | 2 to 16   | `skinny_gemm`, also fused     | skinny GEMM, fused in bfloat16          |
| decode  | 17 to 256 | `batched_gemm`                | `batched_gemm`, which dequantises tiles |
| prefill | graph     | `batched_gemm`                | `batched_gemm`                          |
| prefill | few       | tiled GEMM, in 16 bits        | `quantized_linear`                      |
| prefill | many      | cuBLAS                        | `quantized_linear`: dequantise, cuBLAS  |

In float32 and on AMD, 2 to 16 dense rows take the split-K GEMM of `ops/common/projection.py`, after a norm.
A mixture of experts has kernels of its own, for every phase: see `ops/moe`.
"""

from torch import Tensor

from fusewright.llm.backends.cuda.buffers import Buffers
from fusewright.llm.backends.cuda.projections import quantized
from fusewright.llm.backends.cuda.projections.decode import BatchedProjections, DecodeProjections
from fusewright.llm.backends.cuda.projections.prefill import PrefillProjections, ShortPrefillProjections
from fusewright.llm.backends.reference.projections import TorchProjections
from fusewright.llm.models.spec import LayerSpec, MoESpec
from fusewright.llm.models.weights import Model
from fusewright.runtime.target import Target

# Tokens × weights of gate and up. Past this, cuBLAS saves an H100 more than it costs the host.
MAX_SHORT_PREFILL_WORK = 2**33


def for_decode(model: Model, buffers: Buffers, target: Target, positions: Tensor) -> DecodeProjections:
    """A row whose position is negative is vacant."""
    kind = DecodeProjections if buffers.rows <= 16 else BatchedProjections
    return kind(model, buffers, target, positions)


def for_prefill(model: Model, num_tokens: int, max_short: int) -> TorchProjections:
    return (
        ShortPrefillProjections(model, num_tokens) if num_tokens <= max_short else PrefillProjections(model)
    )


def max_short_prefill(model: Model) -> int:
    """In tokens."""
    if model.norm.weight.itemsize != 2 or any(quantized.is_any(layer.linears) for layer in model.layers):
        return 0
    intermediate_size = max(map(_active_size, model.spec.layers))
    return MAX_SHORT_PREFILL_WORK // (2 * model.spec.hidden_size * intermediate_size)


def _active_size(layer: LayerSpec) -> int:
    """The intermediate size of all the MLPs that a token takes."""
    if not isinstance(mlp := layer.mlp, MoESpec):
        return mlp.intermediate_size
    return mlp.top_k * mlp.intermediate_size + (mlp.shared.intermediate_size if mlp.shared else 0)
