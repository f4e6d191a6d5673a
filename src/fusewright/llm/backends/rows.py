"""Which request is in which row of a captured decode step."""

from collections.abc import Sequence

from fusewright.llm.engine.request import Request
from fusewright.llm.engine.runner import WorkItem


class RowTable:
    def __init__(self, num_rows: int) -> None:
        self.num_rows = num_rows
        self.row_of: dict[Request, int] = {}

    def update(self, items: Sequence[WorkItem]) -> tuple[list[WorkItem], list[int]]:
        """Follow a decode batch. Returns the items that are new to it, and the rows that it left vacant."""
        joined = [item for item in items if item.request not in self.row_of]
        if not joined and len(items) == len(self.row_of):
            return [], []
        before = set(self.row_of.values())
        self.row_of = {
            item.request: self.row_of[item.request] for item in items if item.request in self.row_of
        }
        free = sorted(set(range(self.num_rows)) - set(self.row_of.values()))
        self.row_of.update(zip((item.request for item in joined), free, strict=False))
        return joined, sorted(before - set(self.row_of.values()))

    def clear(self) -> None:
        self.row_of = {}
