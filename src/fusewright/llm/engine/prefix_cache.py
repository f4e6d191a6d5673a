"""Finds the full pages of a prefix that has been computed before, and the recurrent state at their end."""

import hashlib
import sys
import weakref
from array import array
from collections import Counter, OrderedDict
from collections.abc import Container, Iterable, Sequence
from itertools import pairwise
from typing import NamedTuple, Self

from fusewright.llm.engine.pages import Page, PagePool, PageTable

Key = tuple[bytes, bool, int]  # a page's hash, its table's `is_long`, and its group
SNAPSHOT = -1  # in place of the group, for the recurrent state at the page's end


class Match(NamedTuple):
    pages: PageTable
    length: int  # that a request can resume from
    kv_length: int  # which is more if a snapshot is all that is missing


def page_hashes(tokens: Sequence[int], page_size: int, salt: bytes) -> list[bytes]:
    """One for each full page, over all tokens up to its end. A collision would leak another request's KV."""
    raw, hashes, running = array("i", tokens), [], hashlib.sha256(salt)
    for end in range(page_size, len(tokens) + 1, page_size):
        running.update(raw[end - page_size : end])
        hashes.append(running.digest())
    return hashes


def branch_points(prompts: Sequence[Sequence[int]], page_size: int) -> list[list[int]]:
    """For each prompt, the end of the last page that it shares with each of the others, ascending."""
    hashes = [page_hashes(prompt, page_size, b"") for prompt in prompts]
    counts = Counter(key for keys in hashes for key in keys)
    sharers = [[*(counts[key] for key in keys), 1] for keys in hashes]
    return [[i * page_size for i, (a, b) in enumerate(pairwise(each), 1) if a > b] for each in sharers]


class PrefixCache:
    """It finds any listed page that is alive, and itself keeps up to `capacity` recently used ones alive."""

    def __init__(self, pool: PagePool, capacity: int, only: Container[bytes] | None = None) -> None:
        self.pool, self.capacity, self.only = pool, capacity, only
        self._index: weakref.WeakValueDictionary[Key, Page] = weakref.WeakValueDictionary()
        self._lru: OrderedDict[Key, Page] = OrderedDict()
        self._size = 0  # of what `_lru` holds, in pages

    @classmethod
    def for_batch(cls, pool: PagePool, prompts: Iterable[Sequence[int]], salt: bytes) -> Self | None:
        """One that lists only the pages that several of these prompts share, if there are any."""
        counts = Counter(key for prompt in prompts for key in page_hashes(prompt, pool.page_size, salt))
        shared = {key for key, count in counts.items() if count > 1}
        return cls(pool, sys.maxsize, shared) if shared else None

    def match(self, tokens: Sequence[int], salt: bytes, is_long: bool) -> Match:
        """The longest cached prefix. With recurrent layers it ends at a snapshot."""
        pool, table, kv_length = self.pool, PageTable(), 0
        hashes = page_hashes(tokens, pool.page_size, salt)
        found = [[self._index.get((key, is_long, g)) for key in hashes] for g in range(len(pool.windows))]
        for count in range(len(hashes), 0, -1):
            length = count * pool.page_size
            firsts = [pool.first_visible(length, window) for window in pool.windows]
            if not all(all(pages[first:count]) for first, pages in zip(firsts, found, strict=True)):
                continue
            kv_length = max(kv_length, length)
            if pool.allocator.state_pages:
                if (snapshot := self._index.get(key := (hashes[count - 1], is_long, SNAPSHOT))) is None:
                    continue
                table.snapshots[length] = snapshot
                if key in self._lru:
                    self._lru.move_to_end(key)
            table.groups, table.num_published = [pages[:count] for pages in found], count
            for first, pages in zip(firsts, table.groups, strict=True):
                pages[:first] = [None] * first
            return Match(table, length, kv_length)
        return Match(table, 0, kv_length)

    def publish(self, table: PageTable, tokens: Sequence[int], salt: bytes) -> None:
        """List the table's full pages, which hold `tokens`, as the most recently used."""
        hashes = page_hashes(tokens, self.pool.page_size, salt)
        table.num_published = len(hashes)
        for index in reversed(range(len(hashes))):  # so that a sequence is evicted from its end
            if self.only is None or hashes[index] in self.only:
                for group, pages in enumerate(table.groups):
                    if (page := pages[index]) is not None:
                        self._keep((hashes[index], table.is_long, group), page)
        self._trim()

    def publish_snapshot(self, table: PageTable, tokens: Sequence[int], salt: bytes) -> None:
        """List the table's snapshot at the end of `tokens`, which fill whole pages."""
        key = page_hashes(tokens, self.pool.page_size, salt)[-1]
        if self.only is None or key in self.only:
            self._keep((key, table.is_long, SNAPSHOT), table.snapshots[len(tokens)])
            self._trim()

    def evict(self) -> bool:
        if self._lru:
            self._size -= self._cost(self._lru.popitem(last=False)[0])
        return bool(self._lru)

    def clear(self) -> None:
        self._index.clear()
        self._lru.clear()
        self._size = 0

    def _keep(self, key: Key, page: Page) -> None:
        if key not in self._lru:
            self._lru[key] = self._index.setdefault(key, page)
            self._lru[key].is_shared = True
            self._size += self._cost(key)
        self._lru.move_to_end(key)

    def _cost(self, key: Key) -> int:
        return self.pool.allocator.state_pages if key[2] == SNAPSHOT else 1

    def _trim(self) -> None:
        while self._size > self.capacity:
            self.evict()
        self.pool.allow_eviction(self)
