"""What the launches of a decode step prefetch of a quantised MLP into L2.

The sizes are from a search on an H100. The first CTAs of a projection load their own weights before they
wait, which covers most of a small MLP. A large one gains 3% of a layer.
"""

from collections.abc import Sequence

from torch import Tensor

from fusewright.llm.models.weights import MLP, Linear, Model
from fusewright.ops.common.prefetch import CHUNK_BYTES, NO_PREFETCH, L2Prefetch
from fusewright.ops.quantized_linear import QuantizedWeight

MIN_GATE_BYTES, MIN_DOWN_BYTES = 12 * 2**20, 24 * 2**20
HEAD = L2Prefetch(0, 640, CHUNK_BYTES)  # the first 2 MB
DOWN_HEAD = L2Prefetch(0, 2048, CHUNK_BYTES)


def in_attention(mlp: MLP) -> tuple[L2Prefetch, Sequence[Tensor | None]]:
    """Of gate and up."""
    gate, up = _packed(mlp.gate, MIN_GATE_BYTES), _packed(mlp.up, MIN_GATE_BYTES)
    return (NO_PREFETCH, (None, None)) if gate is None or up is None else (HEAD, (gate, up))


def in_projection(model: Model, first: Linear) -> tuple[L2Prefetch, Tensor | None]:
    """For the launch that begins with `first`. A mixer's inputs take the gate, and its output takes down."""
    for layer in model.layers:
        if not isinstance(mlp := layer.mlp, MLP):
            continue
        if first is layer.mixer.inputs[0] and (gate := _packed(mlp.gate, MIN_GATE_BYTES)) is not None:
            num_chunks = min(3 * HEAD.num_chunks, gate.nbytes // 4 // CHUNK_BYTES)
            return L2Prefetch(HEAD.num_chunks * CHUNK_BYTES, num_chunks, CHUNK_BYTES), gate
        if first is layer.mixer.out and (down := _packed(mlp.down, MIN_DOWN_BYTES)) is not None:
            return DOWN_HEAD, down
    return NO_PREFETCH, None


def _packed(linear: Linear, min_bytes: int) -> Tensor | None:
    weight = linear.weight
    return weight.data if isinstance(weight, QuantizedWeight) and weight.nbytes >= min_bytes else None
