"""Sampling a token from logits, with temperature, top-k, top-p and min-p."""

import torch
from torch import Tensor

from fusewright.ops.sample import reference
from fusewright.ops.sample.filters import Filters
from fusewright.ops.top_k import MAX_COLS
from fusewright.runtime.checks import Checks
from fusewright.runtime.op import Op

_checks = Checks("sample")


def sample(
    logits: Tensor,
    *,
    temperature: float = 1.0,
    top_k: int | None = None,
    top_p: float | None = None,
    min_p: float | None = None,
    generator: torch.Generator | None = None,
) -> Tensor:
    """Sample one int64 id from each row of `logits[..., vocab_size]`. No gradient.

    The filters apply in the order of the arguments, and mean what they do in transformers. Temperature
    0 takes the first argmax. NaN counts as -inf, and neither is sampled unless the row holds nothing
    else. Randomness comes from `generator`, or else from PyTorch's default generator.
    """
    filters = Filters.checked(_checks, temperature, top_k, top_p, min_p)
    _checks.float_tensor("logits", logits)
    if generator is not None:
        if not isinstance(generator, torch.Generator):
            _checks.fail("generator", "be a torch.Generator", type(generator).__name__, TypeError)
        if generator.device.type != logits.device.type:
            _checks.fail("generator", f"be on the device of logits, {logits.device}", generator.device)
    _checks.integer("the last dimension of logits", logits.shape[-1], 1, MAX_COLS)
    seeds = None
    if filters.temperature > 0:
        kwargs: dict = {} if generator is None else {"generator": generator}  # tracing fails on None
        seeds = torch.randint(reference.NUM_SEEDS, logits.shape[:-1], device=logits.device, **kwargs)
    return _op(logits.detach() if logits.requires_grad else logits, seeds, *filters)


_op = Op(
    "sample(Tensor logits, Tensor? seeds, float temperature, SymInt top_k, float top_p, float min_p)"
    " -> Tensor",
    reference=reference.sample,
)
