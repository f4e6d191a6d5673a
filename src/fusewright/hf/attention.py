"""`fusewright.attention` behind transformers' attention interface.

transformers asks for a mask once, and hands it to every layer. Where attention is causal, ours says only
what else limits it, in a tensor of a dtype that no real mask has. (Other objects would not get through
all that lies between.) Any other mask is that of `sdpa`, and goes there.
"""

from typing import Any

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import sdpa_mask

from fusewright.hf.binding import settings_of
from fusewright.ops import attention
from fusewright.runtime.backend import uses_kernels

NAME = "fusewright"
PADDING = torch.int8  # [batch, 1, 1, keys], or empty if nothing is padded
BORDERS = torch.int32  # [1, 1, 1, tokens + 1], of the documents in all rows laid end to end


def describe_mask(**request: Any) -> Tensor | None:
    batch, queries, keys, first = (
        request[name] for name in ("batch_size", "q_length", "kv_length", "kv_offset")
    )
    padding, device = request.get("attention_mask"), torch.device(request["device"])
    if not _is_ours(request, device) or (padding is not None and padding.shape[1:] != (first + keys,)):
        return sdpa_mask(**request)
    if padding is not None and (_cannot_wait(device) or not padding.all()):
        return padding[:, None, None, first:].to(PADDING)
    if padding is not None or request.get("allow_is_causal_skip", True) or queries != keys or first:
        return torch.empty(0, 0, 0, 0, dtype=PADDING, device=device)

    # A document starts at each token that may not see the one before it. Spare ones are left empty.
    rows, tokens = torch.arange(batch, device=device)[:, None], torch.arange(queries, device=device)
    continues = request["mask_function"](rows, 0, tokens, tokens - 1) & (tokens > 0)
    documents = (~continues).expand(batch, queries).flatten().cumsum(0)
    numbers = torch.arange(batch * queries + 1, device=device)
    return torch.searchsorted(documents, numbers, right=True).to(BORDERS)[None, None, None]


def _is_ours(request: dict[str, Any], device: torch.device) -> bool:
    """Whether a kernel would run, and the last query lines up with the last key, unlike in a static cache."""
    if request.get("use_vmap") or not getattr(request["config"], "is_causal", True):
        return False
    if isinstance(request["q_offset"], Tensor) or isinstance(request["kv_offset"], Tensor):
        return False
    if request["q_offset"] + request["q_length"] != request["kv_offset"] + request["kv_length"]:
        return False
    return (
        device.type == "cuda"
        if torch.compiler.is_compiling()
        else uses_kernels(NAME, device, request["dtype"])
    )


def _cannot_wait(device: torch.device) -> bool:
    return torch.compiler.is_compiling() or (
        device.type == "cuda" and torch.cuda.is_current_stream_capturing()
    )


def attend(module: nn.Module, q: Tensor, k: Tensor, v: Tensor, attention_mask: Any, **options: Any) -> Any:
    mask, window = attention_mask, options.get("sliding_window")
    if mask is None or mask.dtype not in (PADDING, BORDERS):
        return sdpa_attention_forward(module, q, k, v, mask, **options)
    if settings_of(module) is None:  # another model, built from the same config object
        return sdpa_attention_forward(module, q, k, v, _dense(mask, window, q, k), **options)
    shared = {
        "causal": True,
        "window": window,
        "scale": options.get("scaling"),
        "dropout_p": options.get("dropout", 0.0),
    }
    if mask.dtype == PADDING:
        return attention(q, k, v, mask=mask != 0 if mask.numel() else None, **shared).transpose(1, 2), None
    packed = [x.transpose(0, 1).flatten(1, 2)[None] for x in (q, k, v)]
    out = attention(packed[0], packed[1], packed[2], cu_seqlens=mask.flatten(), **shared)
    return out[0].transpose(0, 1).unflatten(0, (q.shape[0], q.shape[2])), None


def _dense(mask: Tensor, window: int | None, q: Tensor, k: Tensor) -> Tensor | None:
    (batch, _, queries, _), keys = q.shape, k.shape[2]
    if not mask.numel() and queries in (1, keys) and (window is None or keys < window):
        return None
    visible = torch.ones(1, 1, queries, keys, dtype=torch.bool, device=q.device).tril(keys - queries)
    if window is not None:
        visible = visible.triu(keys - queries - window + 1)
    if mask.dtype == PADDING:
        return visible & (mask != 0) if mask.numel() else visible
    tokens = torch.arange(batch * keys, device=q.device).view(batch, 1, 1, keys)
    documents = torch.searchsorted(mask.flatten(), tokens, right=True)
    return visible & (documents == documents.mT)


AttentionInterface.register(NAME, attend)
AttentionMaskInterface.register(NAME, describe_mask)
