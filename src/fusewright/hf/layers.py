"""The fused `forward` of each part of a decoder, shared by the families.

A fusion skips the calls of the modules that it covers. So each call first looks whether one of them has
been hooked or wrapped, as by LoRA, and if so calls it after all.
"""

import sys
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers.modeling_layers import GradientCheckpointingLayer
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from fusewright.hf.binding import is_bound, settings_of
from fusewright.nn.plain import is_dense_linear
from fusewright.ops import add_rms_norm, mhc_post, mhc_pre, rms_norm, rope, swiglu
from fusewright.ops.qk_norm_rope import qk_norm_rope
from fusewright.ops.rms_norm import rms_norm_and_input, widened_if_unlike
from fusewright.ops.swiglu_mlp import swiglu_mlp
from fusewright.runtime.compat import may_be_hooked

# Older versions of transformers checkpoint around the whole call of a layer.
_FORWARD_CHECKPOINTS = "__call__" not in vars(GradientCheckpointingLayer)


def norm(module: Any, hidden_states: Tensor) -> Tensor:
    weight, out = module.weight, norm_in_input_dtype(module, hidden_states)
    return out if weight.dtype == out.dtype else out.to(torch.promote_types(weight.dtype, out.dtype))


def norm_in_input_dtype(module: Any, hidden_states: Tensor) -> Tensor:
    return rms_norm(hidden_states, widened_if_unlike(module.weight, hidden_states), module.variance_epsilon)


def mlp(module: Any, x: Tensor) -> Any:
    gate, up, down = module.gate_proj, module.up_proj, module.down_proj
    if may_be_hooked(module.act_fn):
        return NotImplemented
    if recomputes_activation(module):
        return swiglu_mlp(x, gate.weight, up.weight, down.weight)
    return down(swiglu(gate(x), up(x)))


def recomputes_activation(module: Any) -> bool:
    """Whether an MLP's projections are nothing but their weights, so that it can run as one op."""
    layers = module.gate_proj, module.up_proj, module.down_proj
    return all(is_dense_linear(layer) and layer.bias is None for layer in layers)


def attention(
    module: Any,
    hidden_states: Tensor,
    position_embeddings: Any = None,
    attention_mask: Any = None,
    *args: Any,
    **kwargs: Any,
) -> Any:
    settings = settings_of(module)
    cache = args[0] if args else kwargs.pop(settings["cache"], None)
    if "past_key_values" in kwargs or len(args) > 1:  # a spelling that only the class knows what to do with
        return NotImplemented
    q, k, v = (part.unflatten(-1, (-1, module.head_dim)) for part in _projections(module, hidden_states))
    q, k = _positioned(module, q, k, *position_embeddings)
    v = v.transpose(1, 2)
    if cache is not None:
        extras = {"kwargs": kwargs} if settings["cache"] == "cache" else {}  # that came with the new name
        k, v = cache.update(k, v, module.layer_idx, **extras)
    if settings["window"]:
        holder = module if settings["window"] == "module" else module.config
        kwargs["sliding_window"] = holder.sliding_window
    eager = sys.modules[settings["source"]].eager_attention_forward
    attend = ALL_ATTENTION_FUNCTIONS.get_interface(module.config._attn_implementation, eager)
    dropout = module.attention_dropout if module.training else 0.0
    out, weights = attend(module, q, k, v, attention_mask, dropout=dropout, scaling=module.scaling, **kwargs)
    return module.o_proj(out.reshape(*hidden_states.shape[:-1], -1).contiguous()), weights


def _projections(module: Any, x: Tensor) -> tuple[Tensor, ...]:
    """q, k and v. When there are many more tokens than channels, it pays to copy the weights into one."""
    layers = module.q_proj, module.k_proj, module.v_proj
    biases = [layer.bias for layer in layers if is_dense_linear(layer) and layer.weight.requires_grad]
    if x.numel() < 2 * x.shape[-1] ** 2 or len(biases) < 3 or len({bias is None for bias in biases}) > 1:
        return tuple(layer(x) for layer in layers)
    weight = torch.cat([layer.weight for layer in layers])
    bias = None if biases[0] is None else torch.cat(biases)
    q, k, v = F.linear(x, weight, bias).split([layer.weight.shape[0] for layer in layers], -1)
    return q, k, v.contiguous()  # attention saves v, and a view would keep q and k alive too


def _positioned(module: Any, q: Tensor, k: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
    """From tokens first to heads first, normalised if the family does so, and rotated."""
    if hasattr(module, "q_norm"):
        q_norm, k_norm = module.q_norm, module.k_norm
        if _can_skip(q_norm) and _can_skip(k_norm) and q_norm.variance_epsilon == k_norm.variance_epsilon:
            q, k = q.transpose(1, 2), k.transpose(1, 2)
            return qk_norm_rope(q, k, q_norm.weight, k_norm.weight, cos, sin, q_norm.variance_epsilon)
        q, k = q_norm(q), k_norm(k)
    return rope(q.transpose(1, 2), k.transpose(1, 2), cos, sin)


def decoder_layer(module: Any, hidden_states: Tensor, *args: Any, **kwargs: Any) -> Any:
    x, first, second = hidden_states, module.input_layernorm, module.post_attention_layernorm
    if args or not all(_can_skip(part) and part.weight.dtype == x.dtype for part in (first, second)):
        return NotImplemented
    return _checkpointed(_decoder_layer, module, x, kwargs)


def _decoder_layer(module: Any, x: Tensor, **kwargs: Any) -> Tensor:
    first, second = module.input_layernorm, module.post_attention_layernorm
    normed, x = rms_norm_and_input(x, first.weight, first.variance_epsilon)
    attended, _ = module.self_attn(hidden_states=normed, **{"attention_mask": None, **kwargs})
    normed, x = add_rms_norm(attended, x, second.weight, second.variance_epsilon)
    return x + module.mlp(normed)


def hyper_connection(module: Any, hidden_streams: Tensor) -> Any:
    return NotImplemented if may_be_hooked(module.input_norm) else _weigh(module, hidden_streams)[:3]


def hyper_connected_layer(
    module: Any, hidden_states: Tensor, input_ids: Any = None, *args: Any, **kwargs: Any
) -> Any:
    connections = module.attn_hc, module.ffn_hc
    if args or not all(_can_skip(hc) and not may_be_hooked(hc.input_norm) for hc in connections):
        return NotImplemented
    return _checkpointed(_hyper_connected_layer, module, hidden_states, {**kwargs, "input_ids": input_ids})


def _hyper_connected_layer(module: Any, streams: Tensor, input_ids: Any, **kwargs: Any) -> Tensor:
    post, comb, x, streams = _weigh(module.attn_hc, streams)
    streams = mhc_post(streams, module.self_attn(module.input_layernorm(x), **kwargs)[0], post, comb)
    post, comb, x, streams = _weigh(module.ffn_hc, streams)
    return mhc_post(streams, module.mlp(module.post_attention_layernorm(x), input_ids=input_ids), post, comb)


def _weigh(module: Any, streams: Tensor) -> tuple[Tensor, ...]:
    parameters = [widened_if_unlike(p, streams) for p in (module.fn, module.scale, module.base)]
    inner = module.input_norm
    norm_eps = inner.eps if hasattr(inner, "eps") else inner.variance_epsilon
    return mhc_pre(streams, *parameters, iters=module.hc_sinkhorn_iters, eps=module.hc_eps, norm_eps=norm_eps)


def _checkpointed(layer: Callable[..., Tensor], module: Any, x: Tensor, kwargs: dict[str, Any]) -> Tensor:
    """Run `layer`, under gradient checkpointing if the `forward` that it stands in for would be."""
    wanted = module.gradient_checkpointing and module.training and torch.is_grad_enabled()
    if not (wanted and _FORWARD_CHECKPOINTS):
        return layer(module, x, **kwargs)
    unwritten = {"cache": None, "use_cache": False}  # or the second run would append to the cache again
    return module._gradient_checkpointing_func(partial(layer, module, **{**kwargs, **unwritten}), x)


def _can_skip(module: Any) -> bool:
    return is_bound(module) and not may_be_hooked(module)
