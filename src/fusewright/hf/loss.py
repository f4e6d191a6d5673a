"""The fused `forward` of a causal language model: the LM head and the loss."""

import math
from typing import Any

import torch.nn.functional as F
from torch import Tensor
from transformers.loss.loss_utils import ForCausalLMLoss
from transformers.modeling_outputs import CausalLMOutputWithPast

from fusewright.hf.binding import settings_of
from fusewright.nn.plain import is_dense_linear
from fusewright.ops import cross_entropy, linear_cross_entropy
from fusewright.runtime.checks import Checks


def causal_lm(model: Any, *args: Any, **kwargs: Any) -> Any:
    """The logits are skipped only when training with labels, and only if the head is a plain linear."""
    settings = settings_of(model)
    kwargs = {**dict(zip(settings["arguments"], args, strict=False)), **kwargs}
    labels, logits_to_keep = kwargs.pop("labels", None), kwargs.pop("logits_to_keep", 0)
    return_dict = kwargs.pop("return_dict", None)
    if (
        labels is None
        or not isinstance(logits_to_keep, int)
        or logits_to_keep
        or model.loss_function is not ForCausalLMLoss
    ):
        return NotImplemented
    outputs, head = model.model(**kwargs, return_dict=True), model.lm_head
    hidden_states, logits = outputs.last_hidden_state, None
    ignore_index, num_items = kwargs.get("ignore_index", -100), kwargs.get("num_items_in_batch")
    options = {"ignore_index": ignore_index, "reduction": "mean" if num_items is None else "sum"}
    if (target := kwargs.get("shift_labels")) is None:
        target = F.pad(labels, (0, 1), value=ignore_index)[..., 1:]
    if target.numel() != math.prod(shape := list(hidden_states.shape[:-1])):
        Checks(type(model).__name__).fail("labels", f"have shape {shape}", list(target.shape))
    target = target.reshape(shape).to(hidden_states.device)
    if model.training and settings["skip_logits"] and is_dense_linear(head):
        loss = linear_cross_entropy(hidden_states, head.weight, target, linear_bias=head.bias, **options)
    else:
        logits = head(hidden_states)
        loss = cross_entropy(logits, target.to(logits.device), **options)
    if num_items is not None:
        loss = loss / (num_items.to(loss.device) if isinstance(num_items, Tensor) else num_items)

    others = {name: value for name, value in outputs.items() if name != "last_hidden_state"}
    if model.config.return_dict if return_dict is None else return_dict:
        return CausalLMOutputWithPast(loss=loss, logits=logits, **others)
    return loss, logits, *others.values()
