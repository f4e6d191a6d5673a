"""The recurrent layers' states, and the dispatch that advances one."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from fusewright.llm.engine.runner import WorkItem
from fusewright.llm.models.spec import GatedDeltaSpec, RecurrentSpec
from fusewright.llm.models.weights import GatedDelta, ShortConv
from fusewright.runtime.layout import cdiv
from fusewright.webgpu import ComputeEngine, Tensor

DELTA_THREADS = 256  # at most
CONV_THREADS = 64
SCAN_FLOPS = 400  # per token and element of the state. It is far more than are done, as few workgroups run.

State = dict[int, Tensor]  # by layer index
RecurrentLayer = GatedDelta | ShortConv


class Segment(NamedTuple):
    """Consecutive rows of the activations that belong to one request."""

    first_token: int
    num_tokens: int
    start: int | Tensor  # its first position, or each row's on the device
    ring: Sequence[State]  # the state before position n is `ring[n % len(ring)]`


def state_shape(spec: RecurrentSpec) -> tuple[int, int, int, int]:
    """`[workgroups, vectors, threads, 4]`, as `shaders/common/recurrent.wgsl` describes it."""
    history = spec.conv_width - 1
    if not isinstance(spec, GatedDeltaSpec):
        return cdiv(spec.conv_channels, 4 * CONV_THREADS), history, CONV_THREADS, 4
    k_vecs, v_vecs = cdiv(spec.k_head_dim, 4), cdiv(spec.v_head_dim, 4)
    row_vecs = cdiv(k_vecs, DELTA_THREADS // v_vecs)
    threads = max(cdiv(k_vecs, row_vecs) * v_vecs, 2 * k_vecs + v_vecs)
    return spec.num_v_heads, 4 * row_vecs + history, threads, 4


def prefill_segments(engine: ComputeEngine, items: Sequence[WorkItem], layer_index: int) -> Iterator[Segment]:
    """Each item, cut at its snapshots. A segment's state is first copied to where it will end."""
    row = 0
    for item in items:
        start, source = item.start, item.request.pages.state_at(item.start)
        for end, target in (*item.snapshots, (item.end, item.request.pages.state_at(item.end))):
            if start:
                engine.copy(source[layer_index], target[layer_index])
            if end > start:
                yield Segment(row, end - start, start, [target])
            row, start, source = row + end - start, end, target


def scan(
    engine: ComputeEngine,
    layer: RecurrentLayer,
    params: Tensor,
    inputs: Tensor,
    out: Tensor,
    segment: Segment,
) -> None:
    states = {f"state{slot}": state[layer.cache_index] for slot, state in enumerate(segment.ring)}
    workgroups, vectors, threads, _ = states["state0"].shape
    reads = {"inputs": inputs, "params": params}
    uniforms: dict[str, float] = {"first_token": segment.first_token, "num_tokens": segment.num_tokens}
    if isinstance(segment.start, Tensor):
        reads["positions"] = segment.start
    else:
        uniforms["start_position"] = segment.start
    constants: dict[str, Any]
    if isinstance(layer, GatedDelta):
        shader, spec = "gated_delta", layer.spec
        uniforms |= {"num_k_heads": spec.num_k_heads, "num_v_heads": spec.num_v_heads}
        uniforms["eps"] = float(layer.out_norm.eps)
        constants = {"K_DIM": spec.k_head_dim, "V_DIM": spec.v_head_dim}
        constants["ALIGNED"] = (spec.k_head_dim | spec.v_head_dim | inputs.shape[1]) % 4 == 0
    else:
        shader, uniforms["channels"] = "short_conv", layer.spec.conv_channels
        constants = {"HAS_BIAS": layer.spec.bias, "ALIGNED": layer.spec.conv_channels % 4 == 0}
    engine.run(
        shader,
        workgroups,
        reads,
        {"out": out, **states},
        uniforms,
        flops=SCAN_FLOPS * segment.num_tokens * states["state0"].size,
        THREADS=threads,
        RING=len(states),
        CONV_WIDTH=layer.spec.conv_width,
        MATRIX_ROWS=vectors - (layer.spec.conv_width - 1),
        **constants,
    )
