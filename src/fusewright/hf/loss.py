"""The fused `forward` of a causal language model: the LM head and the loss."""

import math
import sys
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers.loss.loss_utils import ForCausalLMLoss

from fusewright.hf.binding import named_arguments, settings_of
from fusewright.nn.plain import is_dense_linear
from fusewright.ops import cross_entropy, linear_cross_entropy
from fusewright.runtime.backend import can_synchronize
from fusewright.runtime.checks import Checks

# Skipping ignored labels costs a gather and a wait for the device, so it has to save at least this much.
MIN_SKIPPED_SHARE = 1 / 16  # of the tokens
MIN_SKIPPED_ON_GPU = 2**36  # multiply-adds of one of the head's GEMMs


def causal_lm(model: Any, *args: Any, **kwargs: Any) -> Any:
    """The logits are skipped only when training with labels, and only if the head is a plain linear."""
    settings, head = settings_of(model), model.lm_head
    config, kwargs = (
        getattr(model.config, "text_config", model.config),
        named_arguments(settings, args, kwargs),
    )
    labels, logits_to_keep = kwargs.pop("labels", None), kwargs.pop("logits_to_keep", 0)
    return_dict = kwargs.pop("return_dict", None)
    if (
        labels is None
        or not isinstance(logits_to_keep, int)
        or logits_to_keep
        or model.loss_function is not ForCausalLMLoss
    ):
        return NotImplemented
    ignore_index, num_items = kwargs.get("ignore_index", -100), kwargs.get("num_items_in_batch")
    options = {"ignore_index": ignore_index, "reduction": "mean" if num_items is None else "sum"}
    if (target := kwargs.get("shift_labels")) is None:
        target = F.pad(labels, (0, 1), value=ignore_index)[..., 1:]
    fuses_head = model.training and settings["skip_logits"] and is_dense_linear(head)
    skipping_pays = _count_ignored(target, ignore_index, head.weight) if fuses_head else None
    if "output_router_logits" in settings["arguments"] and kwargs.get("output_router_logits") is None:
        kwargs["output_router_logits"] = config.output_router_logits

    outputs = model.model(**kwargs, return_dict=True)
    hidden_states, logits = outputs.last_hidden_state, None
    if target.numel() != math.prod(shape := list(hidden_states.shape[:-1])):
        Checks(type(model).__name__).fail("labels", f"have shape {shape}", list(target.shape))
    target = target.reshape(shape).to(hidden_states.device)
    softcap = config.final_logit_softcapping if settings["softcap"] else None
    divisor = config.logits_scaling if settings["scales_logits"] else None
    if fuses_head and (head.bias is None or divisor is None):
        loss = linear_cross_entropy(
            hidden_states if divisor is None else hidden_states / divisor,
            head.weight,
            target,
            linear_bias=head.bias,
            softcap=softcap,
            skip_ignored=skipping_pays is not None and skipping_pays(),
            **options,
        )
    else:
        logits = head(hidden_states) if divisor is None else head(hidden_states) / divisor
        logits = logits if softcap is None else softcap * torch.tanh(logits / softcap)
        loss = cross_entropy(logits, target.to(logits.device), **options)
    if num_items is not None:
        loss = loss / (num_items.to(loss.device) if isinstance(num_items, Tensor) else num_items)

    fields = {"loss": loss, "logits": logits}
    if settings["aux_loss"] and outputs.get("router_logits") is not None:
        fields["aux_loss"] = aux_loss = sys.modules[settings["source"]].load_balancing_loss_func(
            outputs.router_logits,
            outputs.router_logits[0].shape[-1],
            config.num_experts_per_tok,
            kwargs.get("attention_mask"),
        )
        coefficient = getattr(model, "router_aux_loss_coef", config.router_aux_loss_coef)
        fields["loss"] = loss + coefficient * aux_loss.to(loss.device)
    output_class = settings["output_class"]
    fields |= {name: value for name, value in outputs.items() if name in output_class.__dataclass_fields__}
    if model.config.return_dict if return_dict is None else return_dict:
        return output_class(**fields)
    names = (name for name in output_class.__dataclass_fields__ if name in fields)
    return tuple(fields[name] for name in names)


def _count_ignored(target: Tensor, ignore_index: int, weight: Tensor) -> Callable[[], bool] | None:
    """A function that says whether skipping the ignored labels pays, or None if it cannot.

    The count is queued ahead of the backbone, so reading it afterwards leaves the GPU busy.
    """
    if not can_synchronize(weight.device):
        return None
    minimum = max(MIN_SKIPPED_SHARE * target.numel(), MIN_SKIPPED_ON_GPU * weight.is_cuda / weight.numel())
    if minimum > target.numel():
        return None
    count, copied = (target == ignore_index).sum().to("cpu", non_blocking=target.is_cuda), None
    if target.is_cuda:
        copied = torch.cuda.current_stream(target.device).record_event()

    def pays() -> bool:
        if copied is not None:
            copied.synchronize()
        return int(count) >= minimum

    return pays
