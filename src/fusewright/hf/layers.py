"""The fused `forward` of each decoder module, shared by the model families.

A fusion bypasses the submodules that it covers. So every call first checks whether one of them has been
hooked or wrapped, as by LoRA, and if so falls back to calling it.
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
from fusewright.ops.rms_norm import rms_norm_and_input, upcast_if_mixed
from fusewright.ops.swiglu_mlp import swiglu_mlp
from fusewright.runtime.compat import may_be_hooked

# Older versions of transformers checkpoint around the whole call of a layer.
_FORWARD_CHECKPOINTS = "__call__" not in vars(GradientCheckpointingLayer)


def norm(module: Any, hidden_states: Tensor) -> Tensor:
    weight, out = module.weight, norm_in_input_dtype(module, hidden_states)
    return out if weight.dtype == out.dtype else out.to(torch.promote_types(weight.dtype, out.dtype))


def norm_in_input_dtype(module: Any, hidden_states: Tensor) -> Tensor:
    return rms_norm(hidden_states, upcast_if_mixed(module.weight, hidden_states), module.variance_epsilon)


def mlp(module: Any, x: Tensor) -> Any:
    gate, up, down = module.gate_proj, module.up_proj, module.down_proj
    if may_be_hooked(module.act_fn):
        return NotImplemented
    if recomputes_activation(module):
        return swiglu_mlp(x, gate.weight, up.weight, down.weight)
    return down(swiglu(gate(x), up(x)))


def recomputes_activation(module: Any) -> bool:
    """Whether the MLP's projections are plain, bias-free linears, so that it can run as one op."""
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
    if "past_key_values" in kwargs or len(args) > 1:  # a calling convention that only the class handles
        return NotImplemented
    q, k, v = (part.unflatten(-1, (-1, module.head_dim)) for part in _project_qkv(module, hidden_states))
    q, k = _norm_and_rope(module, q, k, *position_embeddings)
    v = v.transpose(1, 2)
    if cache is not None:
        extras = {"kwargs": kwargs} if settings["cache"] == "cache" else {}  # added with the rename
        k, v = cache.update(k, v, module.layer_idx, **extras)
    if settings["window"]:
        holder = module if settings["window"] == "module" else module.config
        kwargs["sliding_window"] = holder.sliding_window
    eager = sys.modules[settings["source"]].eager_attention_forward
    attention_fn = ALL_ATTENTION_FUNCTIONS.get_interface(module.config._attn_implementation, eager)
    dropout = module.attention_dropout if module.training else 0.0
    out, attn_weights = attention_fn(
        module, q, k, v, attention_mask, dropout=dropout, scaling=module.scaling, **kwargs
    )
    return module.o_proj(out.reshape(*hidden_states.shape[:-1], -1).contiguous()), attn_weights


def _project_qkv(module: Any, x: Tensor) -> tuple[Tensor, ...]:
    """With at least 2 × hidden_size tokens, it pays to concatenate the weights and run one GEMM."""
    layers = module.q_proj, module.k_proj, module.v_proj
    biases = [layer.bias for layer in layers if is_dense_linear(layer) and layer.weight.requires_grad]
    if x.numel() < 2 * x.shape[-1] ** 2 or len(biases) < 3 or len({bias is None for bias in biases}) > 1:
        return tuple(layer(x) for layer in layers)
    weight = torch.cat([layer.weight for layer in layers])
    bias = None if biases[0] is None else torch.cat(biases)
    q, k, v = F.linear(x, weight, bias).split([layer.weight.shape[0] for layer in layers], -1)
    return q, k, v.contiguous()  # attention saves v, and a view would keep q and k alive too


def _norm_and_rope(module: Any, q: Tensor, k: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
    """QK norm if the family has it, then RoPE. Transposes `[B, T, H, D]` to `[B, H, T, D]`."""
    if hasattr(module, "q_norm"):
        q_norm, k_norm = module.q_norm, module.k_norm
        if _can_bypass(q_norm) and _can_bypass(k_norm) and q_norm.variance_epsilon == k_norm.variance_epsilon:
            q, k = q.transpose(1, 2), k.transpose(1, 2)
            return qk_norm_rope(q, k, q_norm.weight, k_norm.weight, cos, sin, q_norm.variance_epsilon)
        q, k = q_norm(q), k_norm(k)
    return rope(q.transpose(1, 2), k.transpose(1, 2), cos, sin)


def decoder_layer(module: Any, hidden_states: Tensor, *args: Any, **kwargs: Any) -> Any:
    x, input_norm, post_norm = hidden_states, module.input_layernorm, module.post_attention_layernorm
    if args or not all(
        _can_bypass(part) and part.weight.dtype == x.dtype for part in (input_norm, post_norm)
    ):
        return NotImplemented
    return _checkpointed(_decoder_layer, module, x, kwargs)


def _decoder_layer(module: Any, x: Tensor, **kwargs: Any) -> Tensor:
    input_norm, post_norm = module.input_layernorm, module.post_attention_layernorm
    normed, x = rms_norm_and_input(x, input_norm.weight, input_norm.variance_epsilon)
    attn_out, _ = module.self_attn(hidden_states=normed, **{"attention_mask": None, **kwargs})
    normed, x = add_rms_norm(attn_out, x, post_norm.weight, post_norm.variance_epsilon)
    return x + module.mlp(normed)


def hyper_connection(module: Any, hidden_streams: Tensor) -> Any:
    if may_be_hooked(module.input_norm):
        return NotImplemented
    post, comb, collapsed, _streams = _mhc_pre(module, hidden_streams)
    return post, comb, collapsed


def hyper_connected_layer(
    module: Any, hidden_states: Tensor, input_ids: Any = None, *args: Any, **kwargs: Any
) -> Any:
    connections = module.attn_hc, module.ffn_hc
    if args or not all(_can_bypass(hc) and not may_be_hooked(hc.input_norm) for hc in connections):
        return NotImplemented
    return _checkpointed(_hyper_connected_layer, module, hidden_states, {**kwargs, "input_ids": input_ids})


def _hyper_connected_layer(module: Any, streams: Tensor, input_ids: Any, **kwargs: Any) -> Tensor:
    post, comb, x, streams = _mhc_pre(module.attn_hc, streams)
    streams = mhc_post(streams, module.self_attn(module.input_layernorm(x), **kwargs)[0], post, comb)
    post, comb, x, streams = _mhc_pre(module.ffn_hc, streams)
    return mhc_post(streams, module.mlp(module.post_attention_layernorm(x), input_ids=input_ids), post, comb)


def _mhc_pre(module: Any, streams: Tensor) -> tuple[Tensor, ...]:
    parameters = [upcast_if_mixed(p, streams) for p in (module.fn, module.scale, module.base)]
    input_norm = module.input_norm
    norm_eps = input_norm.eps if hasattr(input_norm, "eps") else input_norm.variance_epsilon
    return mhc_pre(streams, *parameters, iters=module.hc_sinkhorn_iters, eps=module.hc_eps, norm_eps=norm_eps)


def _checkpointed(layer: Callable[..., Tensor], module: Any, x: Tensor, kwargs: dict[str, Any]) -> Tensor:
    """Run `layer`, under gradient checkpointing if the `forward` that it replaces would be."""
    enabled = module.gradient_checkpointing and module.training and torch.is_grad_enabled()
    if not (enabled and _FORWARD_CHECKPOINTS):
        return layer(module, x, **kwargs)
    no_cache = {"cache": None, "use_cache": False}  # or the recomputation appends to the KV cache again
    return module._gradient_checkpointing_func(partial(layer, module, **{**kwargs, **no_cache}), x)


def _can_bypass(module: Any) -> bool:
    return is_bound(module) and not may_be_hooked(module)
