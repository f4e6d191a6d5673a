"""Which rival a result is held against, and whether a speed-up over it means anything."""

from typing import NamedTuple

from fusewright.bench.results import Result

_OUR_OWN = ("plain", "unquantised")
_ENGINES = ("vLLM", "llama.cpp")
_GENERATION = ("batching", "experts", "models", "serve")
# What their users would run instead (Marlin, fused MoE, FLA, causal-conv1d, FlashInfer) is not benchmarked.
_WEAK_FIELD = ("quantized_linear", "moe", "gated_delta_rule", "short_conv", "sample", "sweep")


class Verdict(NamedTuple):
    rival: str | None  # the strongest that ran
    speedup: float | None  # none for a win over a field that lacks the strong rival

    @property
    def is_loss(self) -> bool:
        return self.speedup is not None and self.speedup < 1

    def __str__(self) -> str:
        if self.speedup is None:
            return "no rival" if self.rival is None else "no strong rival"
        if 0.995 <= self.speedup < 1:  # which would round to 1.00
            return f"{min(self.speedup, 0.999):.3f}× LOSS"
        return f"{self.speedup:.2f}×{' LOSS' * self.is_loss}"


def verdict(result: Result) -> Verdict:
    """A loss counts whoever it is to. A win counts only if the strong rival ran."""
    if not result.rivals:
        return Verdict(None, None)
    others = [name for name in result.rivals if result.is_behind or name not in _OUR_OWN]
    best = min(others or result.rivals, key=result.speedup_over)
    return Verdict(best, result.speedup_over(best) if result.is_behind or _has_strong_rival(result) else None)


def _has_strong_rival(result: Result) -> bool:
    if result.unit == "tokens/s" or result.name in _GENERATION:
        return any(name in _ENGINES for name in result.rivals)
    if result.name == "lora" or result.case.startswith("LoRA"):
        return "unsloth" in result.rivals
    return result.name not in _WEAK_FIELD
