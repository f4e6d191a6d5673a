"""`fusewright.attention` behind transformers' attention interface.

transformers builds one mask per forward pass and passes it to every layer. For causal attention ours
encodes only the padding or the `cu_seqlens`, as a tensor whose dtype no real mask has; a non-tensor would
not survive the code in between. Any other mask is built as for `sdpa`, and that call goes to `sdpa`.

The config names this attention only while the backbone runs. Trainers read the name to choose their padding,
and copy it to the reference models that they load, which are not patched.
"""

from typing import Any

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import sdpa_mask

from fusewright.hf.binding import named_arguments, settings_of
from fusewright.ops import attention
from fusewright.ops.attention.checks import MAX_HEAD_DIM
from fusewright.runtime.backend import can_synchronize, uses_kernels
from fusewright.runtime.compat import is_transformed

NAME = "fusewright"
PADDING_DTYPE = torch.int8  # [batch, 1, 1, kv_len], or empty if nothing is padded
CU_SEQLENS_DTYPE = torch.int32  # [1, 1, 1, tokens + 1], of the sequences of the flattened batch
MIN_WIDE_QUERIES = 1024  # with fewer, `wide_attention` is bound by its launches


def backbone(module: Any, *args: Any, **kwargs: Any) -> Any:
    """The `forward` of a model that builds the masks."""
    config = getattr(module.config, "text_config", module.config)
    inputs = named_arguments(settings_of(module), args, kwargs)
    if config._attn_implementation != "sdpa" or _may_attend_within_images(config, inputs):
        return NotImplemented
    config._attn_implementation = NAME
    try:
        return type(module).forward(module, *args, **kwargs)
    finally:
        config._attn_implementation = "sdpa"


def _may_attend_within_images(config: Any, inputs: dict[str, Any]) -> bool:
    """In Gemma 3 and the larger Gemma 4s, an image's tokens see each other in both directions."""
    if getattr(config, "use_bidirectional_attention", None) == "vision":
        return inputs.get("mm_token_type_ids") is not None
    return inputs.get("token_type_ids") is not None and config.model_type == "gemma3_text"


def is_encoded(mask: Any) -> bool:
    return isinstance(mask, Tensor) and mask.dtype in (PADDING_DTYPE, CU_SEQLENS_DTYPE)


def is_packed(mask: Tensor) -> bool:
    return mask.dtype == CU_SEQLENS_DTYPE


def decode(mask: Tensor) -> tuple[Tensor | None, Tensor | None]:
    """An encoded mask as the `mask` and the `cu_seqlens` of `fusewright.attention`."""
    if is_packed(mask):
        return None, mask.flatten()
    return (mask != 0 if mask.numel() else None), None


def make_mask(**mask_args: Any) -> Tensor | None:
    batch, q_len = mask_args["batch_size"], mask_args["q_length"]
    kv_len, kv_offset = mask_args["kv_length"], mask_args["kv_offset"]
    padding, device = mask_args.get("attention_mask"), torch.device(mask_args["device"])
    if not _is_supported(mask_args, device) or (
        padding is not None and padding.shape[1:] != (kv_offset + kv_len,)
    ):
        return sdpa_mask(**mask_args)
    if padding is not None and (not can_synchronize(device) or not padding.all()):
        return padding[:, None, None, kv_offset:].to(PADDING_DTYPE)
    if padding is not None or mask_args.get("allow_is_causal_skip", True) or q_len != kv_len or kv_offset:
        return torch.empty(0, 0, 0, 0, dtype=PADDING_DTYPE, device=device)

    # A sequence starts at each token that cannot attend to the previous one. Unused entries are empty.
    rows, tokens = torch.arange(batch, device=device)[:, None], torch.arange(q_len, device=device)
    continues = mask_args["mask_function"](rows, 0, tokens, tokens - 1) & (tokens > 0)
    seq_ids = (~continues).expand(batch, q_len).flatten().cumsum(0)
    all_seq_ids = torch.arange(batch * q_len + 1, device=device)
    return torch.searchsorted(seq_ids, all_seq_ids, right=True).to(CU_SEQLENS_DTYPE)[None, None, None]


def _is_supported(mask_args: dict[str, Any], device: torch.device) -> bool:
    """Whether a kernel would run, and the causal mask is bottom-right aligned (not so in a static cache)."""
    if mask_args.get("use_vmap") or not getattr(mask_args["config"], "is_causal", True):
        return False
    if isinstance(mask_args["q_offset"], Tensor) or isinstance(mask_args["kv_offset"], Tensor):
        return False
    if mask_args["q_offset"] + mask_args["q_length"] != mask_args["kv_offset"] + mask_args["kv_length"]:
        return False
    return (
        device.type == "cuda"
        if torch.compiler.is_compiling()
        else uses_kernels(NAME, device, mask_args["dtype"])
    )


# Older pickles of patched models refer to this function by name.
def attend(module: nn.Module, q: Tensor, k: Tensor, v: Tensor, attention_mask: Any, **options: Any) -> Any:
    mask, window = attention_mask, options.get("sliding_window")
    if not is_encoded(mask):
        return sdpa_attention_forward(module, q, k, v, mask, **options)
    drops_packed_queries = is_packed(mask) and q.shape[2] != k.shape[2]  # as Gemma 4 may
    is_wide = q.shape[3] > MAX_HEAD_DIM
    if (
        is_wide
        and settings_of(module) is not None
        and not drops_packed_queries
        and _chunking_pays(q, options)
    ):
        from fusewright.hf.wide_attention import wide_attention

        dense = _to_dense_mask(mask, window, q, k) if mask.numel() or window is not None else None
        return wide_attention(q, k, v, dense, options.get("scaling") or q.shape[3] ** -0.5), None
    if settings_of(module) is None or is_wide or drops_packed_queries:
        return sdpa_attention_forward(module, q, k, v, _to_dense_mask(mask, window, q, k), **options)
    common = {
        "causal": True,
        "window": window,
        "scale": options.get("scaling"),
        "dropout_p": options.get("dropout", 0.0),
    }
    padding, cu_seqlens = decode(mask)
    if cu_seqlens is None:
        return attention(q, k, v, mask=padding, **common).transpose(1, 2), None
    packed_q, packed_k, packed_v = (x.transpose(0, 1).flatten(1, 2)[None] for x in (q, k, v))
    out = attention(packed_q, packed_k, packed_v, cu_seqlens=cu_seqlens, **common)
    return out[0].transpose(0, 1).unflatten(0, (q.shape[0], q.shape[2])), None


def _chunking_pays(q: Tensor, options: dict[str, Any]) -> bool:
    """Whether `wide_attention` can run, and would beat `sdpa`."""
    if torch.compiler.is_compiling() or type(q) is not Tensor or is_transformed() or options.get("dropout"):
        return False
    return q.itemsize == 2 and q.shape[2] >= MIN_WIDE_QUERIES


def _to_dense_mask(mask: Tensor, window: int | None, q: Tensor, k: Tensor) -> Tensor | None:
    """The encoded mask as `sdpa` takes it."""
    batch, q_len, kv_len = q.shape[0], q.shape[2], k.shape[2]
    if not mask.numel() and q_len in (1, kv_len) and (window is None or kv_len < window):
        return None
    visible = torch.ones(1, 1, q_len, kv_len, dtype=torch.bool, device=q.device).tril(kv_len - q_len)
    if window is not None:
        visible = visible.triu(kv_len - q_len - window + 1)
    if mask.dtype == PADDING_DTYPE:
        return visible & (mask != 0) if mask.numel() else visible
    tokens = torch.arange(batch * kv_len, device=q.device).view(batch, 1, 1, kv_len)
    seq_ids = torch.searchsorted(mask.flatten(), tokens, right=True)
    return visible & (seq_ids == seq_ids.mT[:, :, -q_len:])


AttentionInterface.register(NAME, attend)
AttentionMaskInterface.register(NAME, make_mask)
