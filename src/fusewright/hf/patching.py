"""`patch` and `unpatch`."""

import inspect
from collections import defaultdict
from dataclasses import dataclass
from typing import Any

import transformers
from torch import nn

from fusewright.hf import attention, binding, trl_head
from fusewright.hf.families import FAMILIES, WRAPPERS, WRAPPERS_THAT_BUILD_MASKS
from fusewright.hf.loss import causal_lm
from fusewright.hf.rules import PatchRule, patch_rules
from fusewright.hf.self_attention import self_attention
from fusewright.ops.attention.checks import MAX_HEAD_DIM
from fusewright.runtime.checks import Checks

_WIDE = f" + chunked attention (from {attention.MIN_WIDE_QUERIES} tokens, in 16 bits)"


@dataclass(frozen=True)
class PatchReport:
    """By module name: what was fused, and why something was skipped. A partly fused module is in both."""

    fused: dict[str, str]
    skipped: dict[str, str]

    def __str__(self) -> str:
        lines = []
        for word, entries in (("fused", self.fused), ("left", self.skipped)):
            names = defaultdict(list)
            for name, text in entries.items():
                names[text].append(name)
            for text, (first, *others) in names.items():
                lines.append(f"{word:<6}{text}: {first}{f' and {len(others)} more' if others else ''}")
        return "\n".join(lines)


def patch(model: nn.Module, *, skip_logits: bool = True) -> PatchReport:
    """Make one transformers model run on fused kernels, in place. It may be wrapped, as by PEFT or DDP.

    Parameters and state-dict keys are unchanged, and patching is idempotent. When the
    model is training and gets `labels`, its `logits` are None, unless `skip_logits` is false.
    """
    checks = Checks("patch")
    hf_model = _transformers_model(checks, model)
    model_type = hf_model.config.model_type
    family = hf_model.config.text_config.model_type if model_type in WRAPPERS else model_type
    if family not in FAMILIES:
        types = ", ".join((*FAMILIES, *WRAPPERS))
        checks.fail("model", f"be of one of the types {types}", f"{type(hf_model).__name__} ({family})")
    rules, report = patch_rules(model_type, family, bool(skip_logits)), PatchReport({}, {})
    (trl_head.adopt if skip_logits else trl_head.release)(hf_model)
    for name, module in model.named_modules():
        if (rule := next((rule for rule in rules if isinstance(module, rule.module_class)), None)) is None:
            continue
        name = name or type(module).__name__
        if rule.forward is None:
            report.skipped[name] = rule.description
        elif reason := _skip_reason(module, rule):
            report.skipped[name] = reason
            if rule.forward is causal_lm and skip_logits and trl_head.is_installed():  # it needs no `forward`
                report.fused[name] = "a frozen head under TRL"
        else:
            binding.bind(module, rule.module_class, rule.forward, rule.settings)
            suffix, reason = rule.details(module)
            report.fused[name] = rule.description + suffix
            if reason:
                report.skipped[name] = reason
    if not report.fused and not report.skipped:
        checks.fail("model", f"be built of transformers' own {family} layers", type(hf_model).__qualname__)
    binding.keep_bindings(hf_model)
    for rule in rules:
        if rule.forward is self_attention:
            _switch_attention(model, rule.module_class, report)
    return report


def unpatch(model: nn.Module) -> None:
    """Undo `patch`. It does nothing to a model that is not patched."""
    trl_head.release(_transformers_model(Checks("unpatch"), model))
    for module in model.modules():
        binding.unbind(module)
        _restore_sdpa(module)


def _restore_sdpa(module: nn.Module) -> None:
    """The config of a model pickled by version 0.1.0 names our attention."""
    if getattr(config := vars(module).get("config"), "_attn_implementation", None) == attention.NAME:
        config._attn_implementation = "sdpa"  # type: ignore[union-attr]


def _switch_attention(model: nn.Module, attention_class: type[nn.Module], report: PatchReport) -> None:
    """Switch all layers or none, since they share one mask. Only the default, `sdpa`, is replaced."""
    modules: dict[str, Any] = {name: m for name, m in model.named_modules() if isinstance(m, attention_class)}
    backbones = [module for module in model.modules() if _builds_masks(module, attention_class)]
    for name, module in modules.items():
        _restore_sdpa(module)
        if (implementation := module.config._attn_implementation) != "sdpa":
            reason = f"its attention stays {implementation}, as the model was loaded"
        elif not module.is_causal:
            reason = "its attention is not causal, so it stays sdpa"
        elif not all(other in report.fused for other in modules):
            reason = "not every layer's attention could be fused, so it stays sdpa"
        elif not backbones or any(map(binding.has_foreign_forward, backbones)):
            reason = "something else has replaced the backbone's forward, so its attention stays sdpa"
        else:
            report.fused[name] += " + flash attention" if module.head_dim <= MAX_HEAD_DIM else _WIDE
            continue
        report.skipped.setdefault(name, reason)
    if any(report.fused.get(name, "").endswith(("flash attention", _WIDE)) for name in modules):
        for backbone in backbones:
            binding.bind(backbone, type(backbone), attention.backbone, {})


def _builds_masks(module: nn.Module, attention_class: type[nn.Module]) -> bool:
    if not isinstance(module, transformers.PreTrainedModel):
        return False
    if hasattr(module, "language_model"):
        return module.config.model_type in WRAPPERS_THAT_BUILD_MASKS
    stacks = (child for child in module.children() if isinstance(child, nn.ModuleList))
    return any(isinstance(part, attention_class) for stack in stacks for part in stack.modules())


def _transformers_model(checks: Checks, model: Any) -> Any:
    modules = model.modules() if isinstance(model, nn.Module) else ()
    if (found := next((m for m in modules if isinstance(m, transformers.PreTrainedModel)), None)) is None:
        checks.fail("model", "be a transformers model", type(model).__name__, TypeError)
    return found


def _skip_reason(module: nn.Module, rule: PatchRule) -> str | None:
    if origin := _overriding_module(type(module).forward, rule.module_class.forward):
        return f"its class has another forward, from {origin}"
    if " ".join(arguments := binding.forward_arg_names(rule.module_class)) not in rule.signatures:
        return f"its forward has an unknown signature, ({', '.join(arguments)})"
    if binding.has_foreign_forward(module):
        return "something else has replaced its forward"
    return rule.skip_reason(module)


def _overriding_module(forward: Any, known: Any) -> str | None:
    """The Python module that overrode or wrapped `known`, or None if only transformers did."""
    origin = getattr(forward, "__globals__", {}).get("__name__", type(forward).__module__)
    if not origin.startswith(("transformers.", "kernels.")):
        return origin
    if hasattr(forward, "__wrapped__"):
        return _overriding_module(forward.__wrapped__, known)
    return None if forward is inspect.unwrap(known) else origin
