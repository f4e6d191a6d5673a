"""The fused `forward` of a causal language model: its head and its loss."""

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
    """Only training with labels skips the logits, and only if the head would do nothing but compute them."""
    settings = settings_of(model)
    kwargs = {**dict(zip(settings["arguments"], args, strict=False)), **kwargs}
    labels, keep = kwargs.pop("labels", None), kwargs.pop("logits_to_keep", 0)
    as_dict = kwargs.pop("return_dict", None)
    if labels is None or not isinstance(keep, int) or keep or model.loss_function is not ForCausalLMLoss:
        return NotImplemented
    inner, head = model.model(**kwargs, return_dict=True), model.lm_head
    hidden, logits = inner.last_hidden_state, None
    ignored, count = kwargs.get("ignore_index", -100), kwargs.get("num_items_in_batch")
    options = {"ignore_index": ignored, "reduction": "mean" if count is None else "sum"}
    if (target := kwargs.get("shift_labels")) is None:
        target = F.pad(labels, (0, 1), value=ignored)[..., 1:]
    if target.numel() != math.prod(shape := list(hidden.shape[:-1])):
        Checks(type(model).__name__).fail("labels", f"have shape {shape}", list(target.shape))
    target = target.reshape(shape).to(hidden.device)
    if model.training and settings["skip_logits"] and is_dense_linear(head):
        loss = linear_cross_entropy(hidden, head.weight, target, linear_bias=head.bias, **options)
    else:
        logits = head(hidden)
        loss = cross_entropy(logits, target.to(logits.device), **options)
    if count is not None:
        loss = loss / (count.to(loss.device) if isinstance(count, Tensor) else count)

    others = {name: value for name, value in inner.items() if name != "last_hidden_state"}
    if model.config.return_dict if as_dict is None else as_dict:
        return CausalLMOutputWithPast(loss=loss, logits=logits, **others)
    return loss, logits, *others.values()
