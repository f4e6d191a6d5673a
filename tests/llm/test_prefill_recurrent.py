"""The recurrent layers' prefill kernels leave the outputs, states and snapshots that the reference does."""

from types import SimpleNamespace

import pytest
import torch
from support import DEVICE, kernels, round_bfloat16_as_a_gpu_does

from fusewright.llm.backends.paged_kv import PagedKV
from fusewright.llm.backends.reference import recurrent
from fusewright.llm.engine.pages import Page
from fusewright.llm.engine.request import Request, SamplingParams
from fusewright.llm.engine.runner import WorkItem
from fusewright.llm.models import spec as specs
from fusewright.llm.models.weights import GatedDelta, RMSNorm, ShortConv
from fusewright.runtime.spec import Random

pytestmark = pytest.mark.kernels

# Each item's start, its length, the states in its ring, and its snapshots.
ITEMS = [(0, 1, 1, ()), (1, 2, 1, (2,)), (7, 1, 2, ()), (5, 67, 1, (7, 72)), (0, 20, 3, (16,))]


def cache(mixer, dtype):
    """The layer under test is the second, so that its state has an offset."""
    attention = specs.AttentionSpec(1, 1, 16, 1.0, specs.RopeSpec(()))
    layers = tuple(specs.LayerSpec(m, specs.MLPSpec(8), 1e-6) for m in (mixer, mixer, attention))
    return PagedKV(specs.ModelSpec(8, 8, layers, 1e-6, True, 128), dtype, DEVICE, 128, None)


def work(kv):
    """The items, and each state with its position. All that must not be read is NaN."""
    random, items, states = Random(torch.float32, DEVICE), [], []
    for start, count, ring, snapshots in ITEMS:
        request = Request([0] * (start + count + 1), 1, SamplingParams())
        pages = request.pages
        pages.states = [Page(kv.allocate_state().fill_(torch.nan)) for _ in range(ring)]
        pages.snapshots = {at: Page(kv.allocate_state().fill_(torch.nan)) for at in snapshots}
        if start:
            matrix, conv = kv.state_view(pages.state_at(start), 1)
            matrix.copy_(random(len(matrix)))
            conv[live_rows(start, len(conv))] = random(min(start, len(conv) - 1), conv.shape[1])
        items.append(item := WorkItem(request, start, count))
        states += [*item.snapshots, (item.end, pages.state_at(item.end))]
    return items, states


def live_rows(position, width):
    return [at % width for at in range(max(position - width + 1, 0), position)]


def assert_as_the_reference(step, inputs, layer, launches, tolerance, has_spares):
    from fusewright.llm.backends.cuda.buffers import Buffers
    from fusewright.llm.backends.cuda.prefill_recurrent import Capacity, RecurrentPrefill

    rows, dtype = len(inputs[0]), inputs[0].dtype
    kv = cache(layer.spec, dtype)
    (items, states), (their_items, their_states) = work(kv), work(kv)
    runner = SimpleNamespace(allocator=kv, device=DEVICE, dtype=dtype, upload=lambda x: x.to(DEVICE))
    with kernels() as names:
        buffers = Buffers(rows, dtype, DEVICE, zeroed=False)
        if has_spares:  # as in a graph
            prefill = RecurrentPrefill(runner, [], buffers, Capacity(items=6, stops=11))
            prefill.replace_items(runner, items)
        else:
            prefill = RecurrentPrefill(runner, items, buffers)
        got = [getattr(prefill, step)(*inputs, layer)]
    assert len(names) == launches
    want = [getattr(recurrent, step)(kv, their_items, *inputs, layer)]
    for results, stored in ((got, states), (want, their_states)):
        for position, state in stored:
            assert state[: kv.state_offsets[1]].isnan().all()
            matrix, conv = kv.state_view(state, 1)
            results += matrix, conv[live_rows(position, len(conv))]
    for ours, theirs in zip(got, want, strict=True):
        assert (ours - theirs).norm() <= tolerance * theirs.norm()


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 2e-6), (torch.bfloat16, 8e-3)], ids=str)
def test_gated_delta(dtype, tolerance, monkeypatch):
    round_bfloat16_as_a_gpu_does(monkeypatch)
    spec, random = specs.GatedDeltaSpec(1, 2, 24, 20, 4), Random(dtype, DEVICE, seed=1)
    weights = random(spec.conv_channels, 1, 4), random(2, mean=-2.0), random(2), RMSNorm(random(20), 1e-6)
    rows = sum(item[1] for item in ITEMS)
    inputs = [random(rows, size) for size in (spec.conv_channels, spec.v_size, 2, 2)]
    layer = GatedDelta(spec, 1, None, (), None, *weights)
    assert_as_the_reference("gated_delta", inputs, layer, 4, tolerance, has_spares=dtype == torch.bfloat16)


@pytest.mark.parametrize("width", [1, 3, specs.MAX_CONV_WIDTH])
def test_short_conv(width):
    random = Random(torch.float32, DEVICE, seed=1)
    layer = ShortConv(
        specs.ShortConvSpec(130, width, True), 1, None, (), None, random(130, 1, width), random(130)
    )
    inputs = [random(sum(item[1] for item in ITEMS), 390)]
    assert_as_the_reference("short_conv", inputs, layer, 1, 1e-6, has_spares=width == 3)
