"""The MTP head in plain PyTorch. `backends/mtp.py` says what its cache holds."""

from collections.abc import Sequence

import torch
from torch import Tensor

from fusewright.llm.backends.paged_kv import HIDDEN_ROWS
from fusewright.llm.backends.reference import sampler
from fusewright.llm.backends.reference.projections import TorchProjections, apply_norm
from fusewright.llm.backends.reference.steps import TorchSteps
from fusewright.llm.backends.torch_runner import TorchRunner
from fusewright.llm.engine.request import INVALID_TOKEN, Request
from fusewright.llm.engine.runner import WorkItem


def record_step(runner: TorchRunner, items: Sequence[WorkItem], hidden: Tensor, drawn: Sequence[int]) -> None:
    """After a decode step: keep its hidden states, and write the head's cache."""
    hidden, rows = apply_norm(hidden, runner.model.norm), list[int]()
    live, first = list[WorkItem](), 0
    for item in items:
        if item.request.finish_reason is None:  # its grammar may have failed, which takes its pages
            live.append(item)
            for row, position in enumerate(range(item.start, item.end), first):
                _hidden_at(runner, item.request, position).copy_(hidden[row])
                rows.append(row)
        first += item.count
    if live:
        steps = TorchSteps(runner, live, TorchProjections(runner.model), [max(drawn[row], 0) for row in rows])
        steps.run_mtp(hidden[rows], cache_only=True)


def draft(runner: TorchRunner, items: Sequence[WorkItem]) -> list[list[int]]:
    """See `MTPRunner`."""
    assert runner.model.mtp is not None
    head = runner.model.mtp.model
    projections = TorchProjections(head)
    hidden = {request: _hidden_at(runner, request, start) for request, start, _ in items}
    for offset in range(max(item.count for item in items)):
        step = [WorkItem(r, start + offset, 1) for r, start, count in items if offset < count and r in hidden]
        if not step:
            break
        tokens = [(request.drafts or request.tokens)[-1] for request, _, _ in step]
        steps = TorchSteps(runner, step, projections, tokens)
        out = steps.run_mtp(torch.stack([hidden.pop(item.request) for item in step]))
        results = zip(step, apply_norm(out, head.norm), projections.norm_logits(out), strict=True)
        for (request, position, _), normed, logits in results:
            if (token := sampler.sample(logits, request, position + 1, None)) != INVALID_TOKEN:
                request.drafts.append(token)  # where the sampler's penalties see it
                hidden[request] = normed
    drafts = [item.request.drafts for item in items]
    for item in items:
        item.request.drafts = []
    return drafts


def _hidden_at(runner: TorchRunner, request: Request, position: int) -> Tensor:
    page = request.pages.groups[0][position // runner.allocator.page_size]
    assert page is not None
    return runner.allocator.hidden_view(page.data)[position % HIDDEN_ROWS]
