"""What the launches of a quantised layer prefetch of its MLP into L2, and how they pace their early loads.

The numbers are from a search on an H100. The first CTAs of a projection load their own weights before they
wait, which covers most of a small MLP. A large one gains about 5% of a layer by prefetching.
"""

from collections.abc import Sequence

from torch import Tensor

from fusewright.llm.models.weights import MLP, Linear, Model
from fusewright.ops.common.pacing import NO_PACING, Pacing
from fusewright.ops.common.prefetch import CHUNK_BYTES, NO_PREFETCH, L2Prefetch
from fusewright.ops.quantized_linear import QuantizedWeight

MIN_GATE_BYTES, MIN_DOWN_BYTES = 12 * 2**20, 24 * 2**20
HEAD = L2Prefetch(0, 640, CHUNK_BYTES)  # the first 2 MB
DOWN_HEAD = L2Prefetch(0, 3072, CHUNK_BYTES)

# Of a mixer's inputs, its output, gate and up, and down; by whether the MLP is large, and there is one row.
PACINGS = {
    (True, True): (Pacing(384, 5), Pacing(256, 7), Pacing(136, 11), Pacing(128, 24)),
    (True, False): (Pacing(384, 5), NO_PACING, Pacing(396, 17), NO_PACING),
    (False, True): (NO_PACING, NO_PACING, Pacing(272, 16), NO_PACING),
    (False, False): (NO_PACING,) * 4,
}


def in_attention(mlp: MLP) -> tuple[L2Prefetch, Sequence[Tensor | None]]:
    """Of gate and up."""
    gate, up = _packed(mlp.gate, MIN_GATE_BYTES), _packed(mlp.up, MIN_GATE_BYTES)
    return (NO_PREFETCH, (None, None)) if gate is None or up is None else (HEAD, (gate, up))


def in_projection(model: Model, first: Linear, rows: int) -> tuple[L2Prefetch, Tensor | None]:
    """For the launch that begins with `first`. A mixer's inputs take the gate, and its output takes down."""
    for layer in model.layers:
        if not isinstance(mlp := layer.mlp, MLP):
            continue
        if first is layer.mixer.inputs[0] and (gate := _packed(mlp.gate, MIN_GATE_BYTES)) is not None:
            num_chunks = min(3 * HEAD.num_chunks, gate.nbytes // 4 // CHUNK_BYTES)
            return L2Prefetch(HEAD.num_chunks * CHUNK_BYTES, num_chunks, CHUNK_BYTES), gate
        if first is layer.mixer.out and rows == 1 and (down := _packed(mlp.down, MIN_DOWN_BYTES)) is not None:
            return DOWN_HEAD, down
    return NO_PREFETCH, None


def pacing(model: Model, first: Linear, rows: int) -> Pacing:
    """Of the launch that begins with `first`."""
    for layer in model.layers:
        if not isinstance(mlp := layer.mlp, MLP):
            continue
        is_large = _packed(mlp.down, MIN_DOWN_BYTES) is not None
        launches = layer.mixer.inputs[0], layer.mixer.out, mlp.gate, mlp.down
        for linear, own in zip(launches, PACINGS[is_large, rows == 1], strict=True):
            if linear is first:
                return own
    return NO_PACING


def _packed(linear: Linear, min_bytes: int) -> Tensor | None:
    weight = linear.weight
    return weight.data if isinstance(weight, QuantizedWeight) and weight.nbytes >= min_bytes else None
