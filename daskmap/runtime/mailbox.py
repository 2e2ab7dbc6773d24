"""Where a device finds what has happened while it was busy, and where its pieces wait for credit."""

import threading
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from queue import Empty, SimpleQueue
from typing import Any

from daskmap.lowering.graph import TaskId
from daskmap.lowering.instructions import Transfer
from daskmap.program.op import Array

Transmit = Callable[[Transfer, Array], None]
"""Puts a piece on its way, and returns at once."""


class News:
    """A flag that one thread waits for. Ctrl-C can leave a `threading.Event` locked for good, but not a queue."""

    def __init__(self) -> None:
        self._signals: SimpleQueue[None] = SimpleQueue()

    def set(self) -> None:
        if self._signals.empty():
            self._signals.put(None)

    def clear(self) -> None:
        while not self._signals.empty():
            self._signals.get()

    def wait(self, timeout: float | None = None) -> bool:
        """Wait until it is set, and return whether that came before the timeout."""
        with suppress(Empty):
            self._signals.get(timeout=timeout)
            return True
        return False


class Mailbox:
    """One device's mailbox for one run. Any thread may call it, and messages may come before the run has started."""

    def __init__(self, has_news: News | None = None, lock: "threading.RLock | None" = None) -> None:
        """Mailboxes that deliver to each other directly must share their news and their lock."""
        self.has_news = has_news or News()
        """It is set whenever something arrives."""
        self.error: BaseException | None = None
        """Why the run cannot go on."""
        self.transit_times: dict[TaskId, tuple[float, float]] = {}
        """In a measured run, when each piece left, by its sender's clock, and when it arrived, by this device's."""
        self._lock = lock or threading.RLock()
        self._contents: dict[TaskId, Any] = {}
        self._credit: set[TaskId] = set()
        self._awaiting_credit: dict[TaskId, tuple[Transfer, Array, Transmit]] = {}
        self._forwards: defaultdict[TaskId, list[tuple[Transfer, Transmit]]] = defaultdict(list)

    def deliver(self, number: TaskId, value: Any = None) -> None:
        """Leave a piece, an upload or a load for the device. Receipts, signals and stores have no value."""
        with self._lock:
            if self.error:
                return
            self._contents[number] = value
            for transfer, transmit in self._forwards.pop(number, ()):
                self.send(transfer, value, transmit)
        self.has_news.set()

    def take(self, numbers: Sequence[TaskId]) -> list[Any] | None:
        """Remove and return what has come under these numbers, or return None unless all of them have."""
        with self._lock:
            if all(number in self._contents for number in numbers):
                return [self._contents.pop(number) for number in numbers]
        return None

    def contents(self) -> dict[TaskId, Any]:
        """Return all that has come and has not been taken."""
        with self._lock:
            return dict(self._contents)

    def send(self, transfer: Transfer, piece: Array, transmit: Transmit) -> None:
        """Transmit a piece now if it has the credit that it needs, and else when that comes."""
        with self._lock:
            if self.error:
                return
            if transfer.needs_credit and transfer.number not in self._credit:
                self._awaiting_credit[transfer.number] = transfer, piece, transmit
            else:
                self._credit.discard(transfer.number)
                transmit(transfer, piece)

    def forward(self, transfer: Transfer, number: TaskId, transmit: Transmit) -> None:
        """Send on the piece of that number, as soon as it is here."""
        with self._lock:
            if number in self._contents:
                self.send(transfer, self._contents[number], transmit)
            else:
                self._forwards[number].append((transfer, transmit))

    def grant(self, numbers: Iterable[TaskId]) -> None:
        """Take in a peer's credit for these pieces."""
        with self._lock:
            for number in numbers:
                self._credit.add(number)
                if waiting := self._awaiting_credit.pop(number, None):
                    self.send(*waiting)

    def raise_error(self) -> None:
        """Raise the run's error, if it has one."""
        if self.error:
            raise self.error

    def fail(self, error: BaseException) -> None:
        """End the run with this error, unless it has one already. All that is here, or comes later, is dropped."""
        with self._lock:
            self.error = self.error or error
            self._contents.clear()
            self._awaiting_credit.clear()
            self._forwards.clear()
        self.has_news.set()
