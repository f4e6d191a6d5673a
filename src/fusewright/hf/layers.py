"""The fused `forward` of MLPs and decoder layers, shared by the model families.

A fusion bypasses the submodules that it covers. So every call first checks whether one of them has been
hooked or wrapped, as by LoRA, and if so falls back to calling it.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from transformers.modeling_layers import GradientCheckpointingLayer

from fusewright.hf.binding import can_bypass, is_intercepted, only_argument, settings_of
from fusewright.hf.norms import eps_of, scale_of
from fusewright.hf.projections import gated_mlp, project
from fusewright.ops import add_rms_norm, mhc_post, mhc_pre, swiglu
from fusewright.ops.rms_norm import rms_norm_and_input, upcast_if_mixed

ACTIVATIONS = {"SiLU": "silu", "SiLUActivation": "silu", "GELUTanh": "gelu_tanh"}  # by class name

# Older versions of transformers checkpoint around the whole call of a layer.
_FORWARD_CHECKPOINTS = "__call__" not in vars(GradientCheckpointingLayer)


def mlp(module: Any, *args: Any, **kwargs: Any) -> Any:
    x, settings = only_argument(args, kwargs), settings_of(module)
    if (activation := _fusable_activation(module, settings["act_fn"])) is None:
        return NotImplemented
    *inputs, down = (getattr(module, name) for name in settings["mlp_projections"])
    if len(inputs) == 2:
        return gated_mlp(inputs[0], inputs[1], down, x, activation)
    gate, up = project(inputs, x)[0].chunk(2, -1)
    return project((down,), swiglu(gate, up, activation=activation))[0]


def _fusable_activation(module: Any, name: str | None) -> str | None:
    if name is None:
        return "silu"
    act_fn = getattr(module, name)
    activation = ACTIVATIONS.get(type(act_fn).__name__)
    return None if activation is None or is_intercepted(act_fn) else activation


def decoder_layer(module: Any, hidden_states: Tensor, *args: Any, **kwargs: Any) -> Any:
    settings = settings_of(module)
    norms = [getattr(module, name) for name in settings["pre_norms"]]
    if len(args) > (settings["arguments"][1] == "per_layer_input") or not all(
        can_bypass(norm) and norm.weight.dtype == hidden_states.dtype for norm in norms
    ):
        return NotImplemented
    return _checkpointed(_decoder_layer, module, (hidden_states, *args), kwargs)


def _decoder_layer(module: Any, x: Tensor, per_layer_input: Tensor | None = None, **kwargs: Any) -> Tensor:
    settings = settings_of(module)
    attention_norm, mlp_norm = (getattr(module, name) for name in settings["pre_norms"])

    def finish_branch(out: Any, index: int) -> Tensor:
        out = out[0] if isinstance(out, tuple) else out  # beside attention weights, or a router's scores
        if settings["post_modules"]:
            out = getattr(module, settings["post_modules"][index])(out)
        return out * module.residual_multiplier if settings["scales_branches"] else out

    normed, x = rms_norm_and_input(x, scale_of(attention_norm), eps_of(attention_norm))
    attn_out = finish_branch(module.self_attn(hidden_states=normed, **{"attention_mask": None, **kwargs}), 0)
    normed, x = add_rms_norm(attn_out, x, scale_of(mlp_norm), eps_of(mlp_norm))
    x = x + finish_branch(getattr(module, settings["mlp"])(normed), 1)
    if module.__dict__.get("hidden_size_per_layer_input"):
        x = x + _per_layer_branch(module, x, per_layer_input)
    return x.mul_(module.layer_scalar) if settings["scales_output"] else x


def _per_layer_branch(module: Any, x: Tensor, embedding: Any) -> Tensor:
    (gate,) = project((module.per_layer_input_gate,), x)
    activation = _fusable_activation(module, "act_fn")
    if activation is None:
        gated = module.act_fn(gate) * embedding
    else:
        gated = swiglu(gate, embedding, activation=activation)
    (out,) = project((module.per_layer_projection,), gated)
    return module.post_per_layer_input_norm(out)


def hyper_connection(module: Any, hidden_streams: Tensor) -> Any:
    if is_intercepted(module.input_norm):
        return NotImplemented
    post, comb, collapsed, _streams = _mhc_pre(module, hidden_streams)
    return post, comb, collapsed


def hyper_connected_layer(
    module: Any, hidden_states: Tensor, input_ids: Any = None, *args: Any, **kwargs: Any
) -> Any:
    connections = module.attn_hc, module.ffn_hc
    if args or not all(can_bypass(hc) and not is_intercepted(hc.input_norm) for hc in connections):
        return NotImplemented
    return _checkpointed(_hyper_connected_layer, module, (hidden_states,), {**kwargs, "input_ids": input_ids})


def _hyper_connected_layer(module: Any, streams: Tensor, input_ids: Any, **kwargs: Any) -> Tensor:
    post, comb, x, streams = _mhc_pre(module.attn_hc, streams)
    streams = mhc_post(streams, module.self_attn(module.input_layernorm(x), **kwargs)[0], post, comb)
    post, comb, x, streams = _mhc_pre(module.ffn_hc, streams)
    return mhc_post(streams, module.mlp(module.post_attention_layernorm(x), input_ids=input_ids), post, comb)


def _mhc_pre(module: Any, streams: Tensor) -> tuple[Tensor, ...]:
    parameters = [upcast_if_mixed(p, streams) for p in (module.fn, module.scale, module.base)]
    norm_eps = eps_of(module.input_norm)
    return mhc_pre(streams, *parameters, iters=module.hc_sinkhorn_iters, eps=module.hc_eps, norm_eps=norm_eps)


def _checkpointed(
    layer: Callable[..., Tensor], module: Any, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Tensor:
    """Run `layer`, under gradient checkpointing if the `forward` that it replaces would be."""
    enabled = module.gradient_checkpointing and module.training and torch.is_grad_enabled()
    if not (enabled and _FORWARD_CHECKPOINTS):
        return layer(module, *args, **kwargs)
    no_cache = {"cache": None, "use_cache": False}  # or the recomputation appends to the KV cache again
    return module._gradient_checkpointing_func(partial(layer, module, **{**kwargs, **no_cache}), *args)
