"""`patch` and `unpatch`."""

import inspect
from collections import defaultdict
from dataclasses import dataclass
from typing import Any

import transformers
from torch import nn

from fusewright.hf import attention, binding, layers
from fusewright.hf.families import FAMILIES, Part, arguments_of, parts_of
from fusewright.ops.attention.checks import MAX_CHANNELS
from fusewright.runtime.checks import Checks


@dataclass(frozen=True)
class PatchReport:
    """By module name: what is fused, and why something is not. A module that is fused in part is in both."""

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

    Parameters and state-dict keys stay as they are, and patching twice is the same as once. When the
    model is training and gets `labels`, its `logits` are None, unless `skip_logits` is false.
    """
    checks = Checks("patch")
    inner = _transformers_model(checks, model)
    if (family := inner.config.model_type) not in FAMILIES:
        checks.fail(
            "model", f"be of one of the types {', '.join(FAMILIES)}", f"{type(inner).__name__} ({family})"
        )
    parts, report = parts_of(family, bool(skip_logits)), PatchReport({}, {})
    for name, module in model.named_modules():
        if (part := next((part for part in parts if isinstance(module, part.owner)), None)) is None:
            continue
        name = name or type(module).__name__
        if part.forward is None:
            report.skipped[name] = part.description
        elif obstacle := _obstacle(module, part):
            report.skipped[name] = obstacle
        else:
            binding.bind(module, part.owner, part.forward, part.settings)
            report.fused[name] = part.description
            if shortfall := part.shortfall(module):
                report.skipped[name] = shortfall
    if not report.fused and not report.skipped:
        checks.fail("model", f"be built of transformers' own {family} layers", type(inner).__qualname__)
    if owner := next((part.owner for part in parts if part.forward is layers.attention), None):
        modules = {name: module for name, module in model.named_modules() if isinstance(module, owner)}
        _switch_attention(modules, report)
    return report


def unpatch(model: nn.Module) -> None:
    """Undo `patch`. It does nothing to a model that is not patched."""
    _transformers_model(Checks("unpatch"), model)
    for module in model.modules():
        binding.unbind(module)
        if getattr(config := vars(module).get("config"), "_attn_implementation", None) == attention.NAME:
            config._attn_implementation = "sdpa"  # type: ignore[union-attr]


def _switch_attention(modules: dict[str, Any], report: PatchReport) -> None:
    """In all layers or in none, since they share their mask. Only the default, `sdpa`, is replaced."""
    for name, module in modules.items():
        if (chosen := module.config._attn_implementation) not in ("sdpa", attention.NAME):
            obstacle = f"its attention stays {chosen}, as the model was loaded"
        elif module.head_dim > MAX_CHANNELS:
            obstacle = f"its heads have more than {MAX_CHANNELS} channels, so its attention stays sdpa"
        elif not all(other in report.fused for other in modules):
            obstacle = "not every layer's attention could be fused, so it stays sdpa"
        else:
            module.config._attn_implementation = attention.NAME
            report.fused[name] += " + flash attention"
            continue
        report.skipped.setdefault(name, obstacle)


def _transformers_model(checks: Checks, model: Any) -> Any:
    modules = model.modules() if isinstance(model, nn.Module) else ()
    if (found := next((m for m in modules if isinstance(m, transformers.PreTrainedModel)), None)) is None:
        checks.fail("model", "be a transformers model", type(model).__name__, TypeError)
    return found


def _obstacle(module: nn.Module, part: Part) -> str | None:
    if author := _other_author(type(module).forward, part.owner.forward):
        return f"its class has another forward, from {author}"
    if " ".join(arguments := arguments_of(part.owner)) not in part.arguments:
        return f"its forward has an unknown signature, ({', '.join(arguments)})"
    if binding.is_foreign(module):
        return "something else has replaced its forward"
    return part.obstacle(module)


def _other_author(forward: Any, known: Any) -> str | None:
    """The module that has overridden or wrapped `known`, unless transformers itself did."""
    author = getattr(forward, "__globals__", {}).get("__name__", type(forward).__module__)
    if not author.startswith(("transformers.", "kernels.")):
        return author
    if hasattr(forward, "__wrapped__"):
        return _other_author(forward.__wrapped__, known)
    return None if forward is inspect.unwrap(known) else author
