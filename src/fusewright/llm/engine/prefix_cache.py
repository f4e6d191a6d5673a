"""Finds the full pages of a prefix that has been computed before."""

import hashlib
import weakref
from array import array
from collections import Counter, OrderedDict
from collections.abc import Container, Iterable, Sequence
from typing import Self

from fusewright.llm.engine.pages import Page, PagePool, PageTable

Key = tuple[bytes, int]  # a page's hash, and its group


def page_hashes(tokens: Sequence[int], page_size: int, salt: bytes) -> list[bytes]:
    """One for each full page, over all tokens up to its end. A collision would leak another request's KV."""
    raw, hashes, running = array("i", tokens), [], hashlib.sha256(salt)
    for end in range(page_size, len(tokens) + 1, page_size):
        running.update(raw[end - page_size : end])
        hashes.append(running.digest())
    return hashes


class PrefixCache:
    """It finds any listed page that is alive, and itself keeps up to `capacity` recently used ones alive."""

    def __init__(self, pool: PagePool, capacity: int, only: Container[bytes] | None = None) -> None:
        self.pool, self.capacity, self._only = pool, capacity, only
        self._index: weakref.WeakValueDictionary[Key, Page] = weakref.WeakValueDictionary()
        self._lru: OrderedDict[Key, Page] = OrderedDict()

    @classmethod
    def for_batch(cls, pool: PagePool, prompts: Iterable[Sequence[int]], salt: bytes) -> Self | None:
        """One that lists only the pages that several of these prompts share, if there are any."""
        counts = Counter(key for prompt in prompts for key in page_hashes(prompt, pool.page_size, salt))
        shared = {key for key, count in counts.items() if count > 1}
        return cls(pool, len(shared) * len(pool.windows), shared) if shared else None

    def match(self, tokens: Sequence[int], salt: bytes) -> PageTable:
        """The pages of the longest cached prefix. Its length in pages is their `num_published`."""
        pool, table = self.pool, PageTable()
        hashes = page_hashes(tokens, pool.page_size, salt)
        found = [[self._index.get((key, group)) for key in hashes] for group in range(len(pool.windows))]
        for count in range(len(hashes), 0, -1):
            firsts = [pool.first_visible(count * pool.page_size, window) for window in pool.windows]
            if all(all(pages[first:count]) for first, pages in zip(firsts, found, strict=True)):
                table.groups, table.num_published = [pages[:count] for pages in found], count
                for first, pages in zip(firsts, table.groups, strict=True):
                    pages[:first] = [None] * first
                break
        return table

    def publish(self, table: PageTable, tokens: Sequence[int], salt: bytes) -> None:
        """List the table's full pages, which hold `tokens`, as the most recently used."""
        hashes = page_hashes(tokens, self.pool.page_size, salt)
        table.num_published = len(hashes)
        for index in reversed(range(len(hashes))):  # so that a sequence is evicted from its end
            if self._only is None or hashes[index] in self._only:
                for group, pages in enumerate(table.groups):
                    if (page := pages[index]) is not None:
                        self._keep((hashes[index], group), page)
        while len(self._lru) > self.capacity:
            self.evict()
        self.pool.allow_eviction(self)

    def evict(self) -> bool:
        if self._lru:
            self._lru.popitem(last=False)
        return bool(self._lru)

    def clear(self) -> None:
        self._index.clear()
        self._lru.clear()

    def _keep(self, key: Key, page: Page) -> None:
        listed = self._lru[key] = self._index.setdefault(key, page)
        listed.is_shared = True
        self._lru.move_to_end(key)
