"""Drawing a token from logits, with temperature, top-k, top-p and min-p."""

import torch
from torch import Tensor

from fusewright.ops.sample import reference
from fusewright.ops.sample.filters import Filters
from fusewright.ops.top_k import MAX_WIDTH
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
    """Draw one int64 id from each row of `logits[..., vocabulary]`. No gradient.

    The filters apply in the order of the arguments, and mean what they do in transformers. Temperature
    0 takes the first largest logit. NaN counts as -inf, and neither is drawn unless the row holds
    nothing else. The result follows `generator`, or else `torch.manual_seed`.
    """
    filters = Filters.checked(_checks, temperature, top_k, top_p, min_p)
    _checks.float_tensor("logits", logits)
    if generator is not None:
        if not isinstance(generator, torch.Generator):
            _checks.fail("generator", "be a torch.Generator", type(generator).__name__, TypeError)
        if generator.device.type != logits.device.type:
            _checks.fail("generator", f"be on the device of logits, {logits.device}", generator.device)
    _checks.integer("the last dimension of logits", logits.shape[-1], 1, MAX_WIDTH)
    seeds = None
    if filters.temperature > 0:
        source: dict = {} if generator is None else {"generator": generator}  # tracing trips over a None
        seeds = torch.randint(reference.SEEDS, logits.shape[:-1], device=logits.device, **source)
    return _op(logits.detach() if logits.requires_grad else logits, seeds, *filters)


_op = Op(
    "sample(Tensor logits, Tensor? seeds, float temperature, SymInt top_k, float top_p, float min_p)"
    " -> Tensor",
    reference=reference.sample,
)
