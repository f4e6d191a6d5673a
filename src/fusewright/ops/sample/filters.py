"""Validated sampling parameters, with a neutral value for each filter that is off."""

from typing import NamedTuple

from fusewright.runtime.checks import Checks


class Filters(NamedTuple):
    temperature: float = 0.0  # 0 is greedy
    top_k: int = 0  # 0 is off
    top_p: float = 1.0
    min_p: float = 0.0

    @staticmethod
    def checked(
        check: Checks, temperature: float, top_k: int | None, top_p: float | None, min_p: float | None
    ) -> "Filters":
        top_k = 0 if top_k is None else top_k
        top_p = 1.0 if top_p is None else top_p
        min_p = 0.0 if min_p is None else min_p
        check.number("temperature", temperature, 0)
        check.integer("top_k", top_k, 0)
        check.number("top_p", top_p, 0, 1)
        check.number("min_p", min_p, 0, 1)
        # Kernels take float32 and int32. Beyond these bounds the distribution no longer changes.
        temperature = 0.0 if temperature == 0 else min(max(float(temperature), 1e-30), 1e30)
        return Filters(temperature, min(int(top_k), 2**30), float(top_p), float(min_p))
