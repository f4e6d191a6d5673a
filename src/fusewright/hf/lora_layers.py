"""Reads PEFT's LoRA layers. Each call does so anew, since PEFT switches and merges adapters in place."""

import sys
from collections.abc import Mapping
from typing import Any

from torch import nn

from fusewright.hf.binding import is_intercepted
from fusewright.hf.lora_gemms import Projection
from fusewright.nn.plain import dense_parameters
from fusewright.runtime.compat import submodules


def is_lora(layer: Any) -> bool:
    return "lora_A" in submodules(layer)


def read(layer: Any) -> Projection | str:
    """What calling this linear or LoRA layer would compute now, or else why it has to be called."""
    if "lora_A" not in (children := submodules(layer)):
        return _read_base(layer)
    peft = sys.modules.get("peft.tuners.lora.layer")
    if peft is None or type(layer) is not peft.Linear:
        return f"a layer is a {type(layer).__module__}.{type(layer).__name__}"
    if is_intercepted(layer):
        return "a layer is hooked or wrapped"
    if isinstance(base := _read_base(children["base_layer"]), str):
        return base
    disabled, merged = layer.disable_adapters, layer.merged
    if disabled and merged:
        return "an adapter is disabled while merged"  # so the call unmerges it
    all_a = submodules(children["lora_A"])
    active = [] if disabled or merged else [name for name in layer.active_adapters if name in all_a]
    if len(active) > 1:
        return "several adapters are active"
    return _read_adapter(layer, children, base, active[0]) if active else base


def _read_base(layer: Any) -> Projection | str:
    if (found := dense_parameters(layer)) is None:
        return "a base layer is quantised, sharded, hooked or wrapped"
    return "a base weight is trained too" if found[0].requires_grad else Projection(*found)


def _read_adapter(layer: Any, children: Mapping[str, Any], base: Projection, name: str) -> Projection | str:
    if name in getattr(layer, "lora_variant", ()) or layer.use_dora.get(name):
        return "the adapter is DoRA or another variant"
    a = dense_parameters(submodules(children["lora_A"])[name])
    b = dense_parameters(submodules(children["lora_B"])[name])
    dropout = submodules(children["lora_dropout"])[name]
    if a is None or b is None or a[1] is not None or is_intercepted(dropout):
        return "the adapter is sharded, hooked or wrapped"
    p = dropout.__dict__.get("p", 0.0)
    if type(dropout) not in (nn.Identity, nn.Dropout) or p == 1:
        return f"the adapter's dropout is {dropout}"
    bias, scale = base.bias, layer.scaling[name]
    if b[1] is not None:
        bias = scale * b[1] if bias is None else bias + scale * b[1]
    return Projection(base.weight, bias, a[0], b[0], scale, p if dropout.training else 0.0)
