"""A small cache whose entries are slow to make, and must be made only once."""

import threading
from collections import OrderedDict
from collections.abc import Callable, Hashable
from typing import Generic, TypeVar

Entry = TypeVar("Entry")


class LruCache(Generic[Entry]):
    """The entries that were used most lately. Threads that ask for one key get the very same entry."""

    def __init__(self, capacity: int) -> None:
        self._capacity = capacity
        self._entries: OrderedDict[Hashable, Entry] = OrderedDict()
        self._lock = threading.Lock()
        self._making = threading.RLock()
        """It is held while an entry is made. Look-ups of other entries go on meanwhile."""

    def get_or_make(self, key: Hashable, make: Callable[[], Entry]) -> Entry:
        """Return the entry for this key, and make it first if there is none."""
        entry = self._get(key)
        if entry is not None:
            return entry
        with self._making:
            entry = self._get(key)
            if entry is None:
                entry = make()
                self._put(key, entry)
            return entry

    def _get(self, key: Hashable) -> Entry | None:
        with self._lock:
            entry = self._entries.get(key)
            if entry is not None and len(self._entries) > 1:
                self._entries.move_to_end(key)
            return entry

    def _put(self, key: Hashable, entry: Entry) -> None:
        with self._lock:
            self._entries[key] = entry
            if len(self._entries) > self._capacity:
                self._entries.popitem(last=False)
