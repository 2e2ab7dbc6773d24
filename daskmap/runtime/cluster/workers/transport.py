"""Carries messages from worker to worker, over long-lived connections of Dask's own: TCP, TLS or UCX."""

import asyncio
import contextlib
import contextvars
import logging
import pickle
import threading
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Literal, NamedTuple

import numpy as np
from distributed import Worker
from distributed.comm import Comm
from distributed.protocol import to_serialize

from daskmap.kernels.arrays import on_gpu
from daskmap.lowering.graph import TaskId
from daskmap.program.op import Array
from daskmap.runtime.cluster import dask_internals
from daskmap.runtime.cluster.serialize import aligned_on_arrival, in_memory_order
from daskmap.runtime.mailbox import Mailbox
from daskmap.runtime.trace import read_clock

_SMALL_BYTES = 1 << 16
"""A piece up to this size is pickled by its sender's thread, and travels with the credits and signals."""
_FLUSH_SECONDS = 2e-3

_log = logging.getLogger("daskmap")


class Peer(NamedTuple):
    """A worker. One that has been restarted has a new id, even at the same address."""

    address: str
    id: str


class _Message(NamedTuple):
    """One message. It travels as a list, which is where every kind of comm looks for arrays."""

    kind: Literal["piece", "credit", "signal"]
    """A receipt is a signal."""
    run: str
    numbers: Sequence[TaskId]
    piece: Any = None
    axes: Sequence[int] = ()
    """They transpose the piece from the order in which it travels."""
    needs_receipt: bool = False
    sent_at: float | None = None
    """In a measured run, the time by the sender's clock."""


_Route = tuple[Peer, bool]
"""A peer, and whether it is the channel for large pieces."""


class _Channel:
    """One connection to a peer, and the messages that wait for it."""

    def __init__(self) -> None:
        self.queue: deque[list[Any]] = deque()
        self.has_messages = asyncio.Event()
        self.task: asyncio.Task[None] | None = None


class Transport:
    """A worker's connections. Any thread may send, and never waits.

    There are two channels to a peer, each opened at its first use, so that credit never queues behind a large piece.
    """

    def __init__(self, worker: Worker, mailbox_of: Callable[[str], Mailbox | None]) -> None:
        """`mailbox_of` gives a run's mailbox, or None if the run has ended here."""
        self._worker = worker
        self._mailbox_of = mailbox_of
        self._loop = asyncio.get_running_loop()
        self._channels: dict[_Route, _Channel] = {}
        self._thread = threading.local()
        self._is_flushed = threading.Event()
        self._is_flushed.set()
        dask_internals.add_handlers(worker, self.serve_peer)

    def send_piece(
        self, peer: Peer, run: str, number: TaskId, piece: Array, needs_receipt: bool, is_measured: bool
    ) -> None:
        is_large = on_gpu(piece) or piece.nbytes > _SMALL_BYTES
        stored, axes = in_memory_order(piece)
        packed = to_serialize(aligned_on_arrival(stored)) if is_large else pickle.dumps(stored, protocol=5)
        sent_at = read_clock() if is_measured else None
        self._send(peer, _Message("piece", run, (number,), packed, axes, needs_receipt, sent_at), is_large)

    def send_credit(self, peer: Peer, run: str, numbers: Sequence[TaskId]) -> None:
        self._send(peer, _Message("credit", run, tuple(numbers)))

    def send_signal(self, peer: Peer, run: str, number: TaskId) -> None:
        self._send(peer, _Message("signal", run, (number,)))

    @contextlib.contextmanager
    def corked(self) -> Iterator[None]:
        """Hold back what this thread sends until it flushes, so that many small messages share one write."""
        self._thread.held_back = []
        try:
            yield
        finally:
            self.flush(waits=False)
            del self._thread.held_back

    def flush(self, waits: bool) -> None:
        """Pass on what this thread has held back, and if it `waits`, give that a moment to be written.

        The operating system may otherwise leave the event loop's thread queued behind this one for a whole kernel.
        """
        held_back = self._thread.held_back
        if held_back:
            self._is_flushed.clear()
            self._loop.call_soon_threadsafe(self._enqueue, held_back.copy())
            held_back.clear()
        if waits and not self._is_flushed.wait(_FLUSH_SECONDS):
            self._is_flushed.set()

    def close(self) -> None:
        for channel in self._channels.values():
            if channel.task:
                channel.task.cancel()

    # Sending

    def _send(self, peer: Peer, message: _Message, is_large: bool = False) -> None:
        outgoing = (peer, is_large), list(message)
        held_back = getattr(self._thread, "held_back", None)
        if held_back is None:
            self._loop.call_soon_threadsafe(self._enqueue, [outgoing])
        else:
            held_back.append(outgoing)

    def _enqueue(self, outgoing: Sequence[tuple[_Route, list[Any]]]) -> None:
        for route, message in outgoing:
            channel = self._channels.get(route)
            if channel is None:
                channel = self._channels[route] = _Channel()
                # In the context of the sender's task, Dask would record every later message among that task's metrics.
                channel.task = asyncio.create_task(self._operate(channel, *route), context=contextvars.Context())
            channel.queue.append(message)
            channel.has_messages.set()

    async def _operate(self, channel: _Channel, peer: Peer, is_large: bool) -> None:
        """Connect, and then write messages and read receipts until the connection fails."""
        comm = None
        try:
            worker = self._worker
            comm = await dask_internals.open_stream(worker, peer.address, "serve_peer", is_large, peer=worker.address)
            async with asyncio.TaskGroup() as group:
                group.create_task(self._write(channel, comm, one_at_a_time=is_large))
                group.create_task(self._read(comm))
        except* OSError:
            self._report_failure(peer.address)
        except* Exception:
            _log.exception("daskmap: could not send to %s", peer.address)
            self._report_failure(peer.address)
        finally:
            del self._channels[peer, is_large]
            channel.queue.clear()
            if comm:
                comm.abort()

    async def _write(self, channel: _Channel, comm: Comm, one_at_a_time: bool) -> None:
        queue = channel.queue
        while True:
            await channel.has_messages.wait()
            channel.has_messages.clear()
            while queue:
                count = 1 if one_at_a_time else len(queue)
                await comm.write([queue.popleft() for _ in range(count)], on_error="raise")
            if not any(each.queue for each in self._channels.values()):
                self._is_flushed.set()

    # Receiving

    async def serve_peer(self, comm: Comm, peer: str) -> None:
        """Take the messages of a channel that a peer has opened, for as long as that lasts."""
        try:
            await self._read(comm)
        except OSError:
            pass
        finally:
            comm.abort()
            self._report_failure(peer)

    async def _read(self, comm: Comm) -> None:
        while True:
            # No variable holds the messages, since it would keep their pieces alive during the next read.
            if receipts := self._deliver(await comm.read()):
                await comm.write(receipts)

    def _deliver(self, messages: Sequence[Sequence[Any]]) -> list[list[Any]]:
        """Put messages in their mailboxes, and return the receipts that are due. Those of ended runs are dropped."""
        receipts = []
        for message in map(_Message._make, messages):
            mailbox = self._mailbox_of(message.run)
            if mailbox is None:
                continue
            if message.kind == "credit":
                mailbox.grant(message.numbers)
                continue
            (number,) = message.numbers
            if message.sent_at is not None:
                mailbox.transit_times[number] = message.sent_at, read_clock()
            mailbox.deliver(number, _unpack(message))
            if message.needs_receipt:
                receipts.append(list(_Message("signal", message.run, message.numbers)))
        return receipts

    def _report_failure(self, peer: str) -> None:
        dask_internals.report_to_scheduler(self._worker, "link_failed", peer=peer)


def _unpack(message: _Message) -> Array | None:
    if message.kind != "piece":
        return None
    stored = pickle.loads(message.piece) if isinstance(message.piece, bytes) else message.piece
    if isinstance(stored, np.ndarray):
        stored = np.asarray(stored)
    return stored.transpose(tuple(message.axes))
