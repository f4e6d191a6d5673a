"""The keys and values of one sequence."""

from dataclasses import dataclass
from typing import Any

from fusewright.llm.weights import Model
from fusewright.runtime.layout import cdiv

GRAIN = 256  # capacities are multiples of this, so that the allocator can reuse their blocks
HEADROOM = 256  # positions set aside for new tokens when a request starts


class Cache:
    """One tensor per layer, as `Model.cache_layer` makes it.

    Each sequence has its own, so a long one does not make the others of its batch pay for its length.
    Positions that have not been written hold garbage, and are never read.
    """

    def __init__(self, model: Model) -> None:
        self._model = model
        self.layers: list[Any] = [None] * model.config.layers
        self.capacity = 0
        self.tokens: list[int] = []  # those that a later request may count on finding here

    def reserve(self, positions: int, *, expected: int = 0) -> bool:
        """Make room for `positions`, and for some more if more are expected. Tells if the tensors moved."""
        positions = max(positions, min(expected, positions + HEADROOM))
        if positions <= self.capacity:
            return False
        capacity = cdiv(max(positions, self.capacity * 3 // 2), GRAIN) * GRAIN
        try:
            for index, old in enumerate(self.layers):  # one at a time, so both are never held whole
                self.layers[index] = self._model.cache_layer(old if self.capacity else None, capacity)
        except BaseException:  # layers of two sizes would be misread
            self.capacity, self.tokens = 0, []
            raise
        self.capacity = capacity
        return True


@dataclass(frozen=True)
class Span:
    """Consecutive tokens of one sequence, the first of them at position `start`."""

    cache: Cache
    start: int
    tokens: list[int]

    @property
    def end(self) -> int:
        return self.start + len(self.tokens)
