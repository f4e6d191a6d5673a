"""Finding a prefill's kernels without running them, so that they can be compiled in parallel, or ahead."""

import dataclasses
from collections.abc import Iterator, Sequence

from fusewright.llm.backends.cuda import prefill
from fusewright.llm.backends.cuda.prefill import PrefillPlan, PrefillSteps
from fusewright.llm.backends.torch_runner import TorchRunner
from fusewright.llm.engine.pages import Page
from fusewright.llm.engine.request import Request, SamplingParams
from fusewright.llm.engine.runner import WorkItem
from fusewright.llm.models.forward import forward
from fusewright.llm.models.weights import Layer
from fusewright.runtime.launch import DeferredLaunch, deferred_launches
from fusewright.runtime.layout import cdiv


def prefill_launches(
    runner: TorchRunner, items: Sequence[WorkItem], plan: PrefillPlan
) -> list[DeferredLaunch]:
    """Those that have never run. PyTorch's own kernels do run, and their results are dropped."""
    if runner.stream is None:  # the interpreter compiles nothing
        return []
    # One layer of each kind, since the launches keep all their tensors alive.
    layers = {_kind(layer): layer for layer in runner.model.layers}
    with deferred_launches() as launches:
        steps = PrefillSteps(runner, items, plan)
        hidden = forward(dataclasses.replace(runner.model, layers=tuple(layers.values())), steps)
        if runner.model.mtp is not None:
            steps.prefill_mtp(hidden)
    return launches


def example_prefills(runner: TorchRunner, plan: PrefillPlan, max_batch: int) -> Iterator[list[WorkItem]]:
    """A batch for each choice of kernels. Every position is in one scratch page."""
    kv, unpaged = runner.allocator, prefill.MIN_UNPAGED_TOKENS
    lengths: tuple[int, ...] = (
        1,
        8,
        16,
        17,
        plan.max_short + 1,
        unpaged,
        unpaged + 1,
        runner.max_prefill_tokens,
    )
    if runner.model.spec.moe_layers:  # whose tiles grow with the number of tokens
        lengths += tuple(2**n for n in range(5, 13))
    packed = [[unpaged, 1], [unpaged, 16]] if max_batch > 1 else []
    page, states = Page(kv.allocate()), [Page(kv.allocate_state())] if kv.state_pages else []
    for counts in [[length] for length in lengths] + packed:
        if counts[0] < runner.max_context and sum(counts) <= runner.max_prefill_tokens:
            request = Request([0] * counts[0], 1, SamplingParams())
            request.pages.groups = [[page] * cdiv(counts[0], kv.page_size) for _ in kv.windows]
            request.pages.states = states
            yield [WorkItem(request, 0, count) for count in counts]


def _kind(layer: Layer) -> object:
    weights = [linear.weight for linear in layer.linears]
    return layer.mixer.spec, *[(weight.shape, getattr(weight, "format", None)) for weight in weights]
