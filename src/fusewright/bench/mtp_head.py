"""A seeded random MTP head for a transformers model, which has none of its own."""

import copy
from typing import Any

import torch
from torch import nn


def add_mtp_head(model: Any, seed: int = 0) -> Any:
    """To a Qwen3.5 with random weights, as `model.mtp`, with the names that published checkpoints have."""
    text, size = model.model, model.config.hidden_size
    layer = next(layer for layer in text.layers if hasattr(layer, "self_attn"))
    head = nn.ModuleDict(
        {name: copy.deepcopy(text.norm) for name in ("pre_fc_norm_embedding", "pre_fc_norm_hidden", "norm")}
    )
    head["fc"] = nn.Linear(2 * size, size, bias=False, device=model.device, dtype=model.dtype)
    head["layers"] = nn.ModuleList([copy.deepcopy(layer)])
    generator = torch.Generator(model.device).manual_seed(seed + 1)
    for weight in head.parameters():
        weight.data.normal_(0, weight.shape[-1] ** -0.5 if weight.ndim > 1 else 0.2, generator=generator)
    model.mtp = head
    return model
