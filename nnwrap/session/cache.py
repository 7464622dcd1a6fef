"""Keeping compiled programs within a budget of memory."""

import itertools
import weakref
from collections.abc import Callable, Hashable
from dataclasses import dataclass

ticks = itertools.count()


@dataclass(slots=True)
class Entry[Item]:
    """An item, about how many bytes it holds, and when it was last used."""

    item: Item
    memory: int
    used: int


class Budget:
    """A limit on what some caches hold together. Past it, the items that have gone unused for longest are dropped."""

    def __init__(self, limit: int, on_eviction: Callable[[], None] = lambda: None) -> None:
        self.limit, self._on_eviction = limit, on_eviction
        self.caches: weakref.WeakSet[Cache[object]] = weakref.WeakSet()

    def clear(self) -> None:
        """Drop all items."""
        for cache in self.caches:
            cache.entries.clear()
            cache.memory = 0

    def make_room(self, memory: int) -> None:
        """Drop items if that many more bytes would not fit. It frees a quarter more, so that this is rare."""
        total = memory + sum(cache.memory for cache in self.caches)
        if total <= self.limit:
            return
        held = [(entry.used, cache, key) for cache in self.caches for key, entry in cache.entries.items()]
        for _, cache, key in sorted(held, key=lambda each: each[0]):
            if total <= self.limit * 3 // 4:
                break
            freed = cache.entries.pop(key).memory
            cache.memory, total = cache.memory - freed, total - freed
        self._on_eviction()


class Cache[Item]:
    """Items by key, within a budget that it shares with others. Dropping the cache frees them all."""

    def __init__(self, budget: Budget) -> None:
        self.budget, self.memory = budget, 0
        self.entries: dict[Hashable, Entry[Item]] = {}
        budget.caches.add(self)  # type: ignore[arg-type]

    def get(self, key: Hashable) -> Item | None:
        """The item of that key, if it is still held."""
        if (entry := self.entries.get(key)) is None:
            return None
        entry.used = next(ticks)
        return entry.item

    def put(self, key: Hashable, item: Item, memory: int) -> Item:
        """Hold an item of about that many bytes under a key, and return it."""
        if replaced := self.entries.pop(key, None):
            self.memory -= replaced.memory
        self.budget.make_room(memory)
        self.entries[key] = Entry(item, memory, next(ticks))
        self.memory += memory
        return item
