"""The fused head under TRL's trainers.

They never call a model with labels. They run its backbone, and pass the hidden states and the head's weight
to an autograd function of theirs. `HeadDispatcher` stands in for that function, takes the calls for the
frozen head of a patched model, and passes on all others.
"""

import contextlib
import importlib
import importlib.util
import inspect
import sys
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.function import once_differentiable

from fusewright.runtime.autocast import autocast_like_linear
from fusewright.runtime.backend import uses_kernels

_MODULE, _FUNCTION = "trl.trainer.utils", "_ChunkedLogProbFunction"
_SIGNATURE = (
    "ctx hidden weight bias targets temperature chunk_size final_logit_softcapping logit_scale outputs"
    " support_ids score_ids"
)
_SIGNATURES = (_SIGNATURE, _SIGNATURE + " vocab_size")  # of TRL 1.20 and 1.21

_models: weakref.WeakSet[Any] = weakref.WeakSet()


def adopt(model: nn.Module) -> None:
    """Send TRL's calls for this model's head to our kernel, if TRL is imported and its function is known."""
    _models.add(model)
    if "trl" not in sys.modules:
        return
    with contextlib.suppress(ImportError):  # then its trainers can't run either
        utils = importlib.import_module(_MODULE)
        forward = getattr(function := getattr(utils, _FUNCTION, None), "forward", None)
        if forward is not None and " ".join(inspect.signature(forward).parameters) in _SIGNATURES:
            setattr(utils, _FUNCTION, HeadDispatcher(function))


def release(model: nn.Module) -> None:
    _models.discard(model)


def is_installed() -> bool:
    return isinstance(getattr(sys.modules.get(_MODULE), _FUNCTION, None), HeadDispatcher)


def caveat(fuses_head: bool) -> str:
    """What the report adds to its claim that the loss is fused."""
    if fuses_head and is_installed():
        return " (under TRL, only a frozen head)"
    return " (not where TRL computes the head)" if importlib.util.find_spec("trl") else ""


class HeadDispatcher:
    def __init__(self, function: Any) -> None:
        self.function = function

    def apply(
        self, hidden: Tensor, weight: Tensor, bias: Tensor | None, targets: Tensor, temperature: float,
        chunk_size: int, softcap: float | None, logit_scale: float, outputs: tuple[str, ...], *extras: Any,
    ) -> tuple[Tensor | None, ...]:  # fmt: skip
        plain = bias is None and all(extra is None for extra in extras) and "log_sum_sq_probs" not in outputs
        if plain and _is_frozen_head(weight) and not torch.compiler.is_compiling():
            x, w = autocast_like_linear(hidden, weight)
            if x.dtype == w.dtype and uses_kernels("linear_cross_entropy", x.device, x.dtype):
                # c·tanh(z / c) / T is z / T capped at c / T.
                x = x if logit_scale == temperature else x * (logit_scale / temperature)
                cap = None if softcap is None else softcap / temperature

                def theirs(x: Tensor) -> Any:
                    return self.function.apply(x, w, None, targets, 1.0, chunk_size, cap, 1.0, ("entropy",))

                needs_grad = torch.is_grad_enabled() and x.requires_grad
                log_probs, *metrics = _FrozenHead.apply(x, w, targets, cap, needs_grad, theirs)
                entropy, mean_logits, is_top1 = (
                    metric if name in outputs else None
                    for name, metric in zip(("entropy", "mean_logits", "is_top1"), metrics, strict=True)
                )
                return log_probs, entropy, None, mean_logits, is_top1, None
        options = (temperature, chunk_size, softcap, logit_scale, outputs)
        return self.function.apply(hidden, weight, bias, targets, *options, *extras)


def _is_frozen_head(weight: Tensor) -> bool:
    heads = (model.get_output_embeddings() for model in _models)
    return not weight.requires_grad and any(getattr(head, "weight", None) is weight for head in heads)


class _FrozenHead(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor, targets: Tensor, softcap: float | None, needs_grad: bool,
        theirs: Callable[[Tensor], Any],
    ) -> tuple[Tensor, ...]:  # fmt: skip
        from fusewright.ops.linear_cross_entropy.statistics import token_statistics  # which imports Triton

        found = token_statistics(x, weight, targets, softcap, needs_grad)
        is_top1, ctx.theirs = found.predictions == targets, theirs
        ctx.save_for_backward(x, found.grad_x)
        ctx.set_materialize_grads(False)
        ctx.mark_non_differentiable(found.mean_logits, is_top1)
        return found.log_probs, found.entropy, found.mean_logits, is_top1

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad_log_probs: Any, grad_entropy: Any, *_: Any) -> tuple[Tensor | None, ...]:
        x, unweighted = ctx.saved_tensors
        grad_x = None if grad_log_probs is None else unweighted * grad_log_probs[:, None]
        if grad_entropy is not None:  # an entropy bonus needs the logits again
            with torch.enable_grad():
                (extra,) = torch.autograd.grad(
                    ctx.theirs(x := x.detach().requires_grad_())[1], x, grad_entropy
                )
            grad_x = extra if grad_x is None else grad_x + extra
        return None if grad_x is None else grad_x.to(x.dtype), None, None, None, None, None
