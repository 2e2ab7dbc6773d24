"""Carries messages from worker to worker, over long-lived connections of Dask's own: TCP, TLS or UCX."""

import asyncio
import logging
import pickle
import time
from collections import deque
from collections.abc import Callable, Sequence
from typing import Any, Literal, NamedTuple

import numpy as np
from distributed import Worker
from distributed.comm import Comm
from distributed.protocol import to_serialize

from daskmap.kernels.arrays import on_gpu
from daskmap.lowering.graph import TaskId
from daskmap.program.op import Array
from daskmap.runtime.cluster import dask_internals
from daskmap.runtime.cluster.serialize import aligned_on_arrival
from daskmap.runtime.mailbox import Mailbox

_SMALL_BYTES = 1 << 16
"""A piece up to this size is pickled by its sender's thread, and travels with the credits and signals."""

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
    needs_receipt: bool = False
    sent_at: float | None = None
    """In a measured run, the time by the scheduler's clock."""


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
        self._channels: dict[tuple[Peer, bool], _Channel] = {}
        dask_internals.add_handlers(worker, self.serve_peer)

    def send_piece(
        self, peer: Peer, run: str, number: TaskId, piece: Array, needs_receipt: bool, is_measured: bool
    ) -> None:
        is_large = on_gpu(piece) or piece.nbytes > _SMALL_BYTES
        packed = to_serialize(aligned_on_arrival(piece)) if is_large else pickle.dumps(piece, protocol=5)
        sent_at = self._now() if is_measured else None
        self._send(peer, _Message("piece", run, (number,), packed, needs_receipt, sent_at), is_large)

    def send_credit(self, peer: Peer, run: str, numbers: Sequence[TaskId]) -> None:
        self._send(peer, _Message("credit", run, tuple(numbers)))

    def send_signal(self, peer: Peer, run: str, number: TaskId) -> None:
        self._send(peer, _Message("signal", run, (number,)))

    def close(self) -> None:
        for channel in self._channels.values():
            if channel.task:
                channel.task.cancel()

    def _now(self) -> float:
        return time.time() + dask_internals.clock_offset(self._worker)

    # Sending

    def _send(self, peer: Peer, message: _Message, is_large: bool = False) -> None:
        self._loop.call_soon_threadsafe(self._enqueue, peer, is_large, list(message))

    def _enqueue(self, peer: Peer, is_large: bool, message: list[Any]) -> None:
        channel = self._channels.get((peer, is_large))
        if channel is None:
            channel = self._channels[peer, is_large] = _Channel()
            channel.task = asyncio.create_task(self._operate(channel, peer, is_large))
        channel.queue.append(message)
        channel.has_messages.set()

    async def _operate(self, channel: _Channel, peer: Peer, is_large: bool) -> None:
        """Connect, and then write messages and read receipts until the connection fails."""
        comm = None
        try:
            comm = await dask_internals.open_stream(self._worker, peer.address, "serve_peer", peer=self._worker.address)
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

    @staticmethod
    async def _write(channel: _Channel, comm: Comm, one_at_a_time: bool) -> None:
        queue = channel.queue
        while True:
            await channel.has_messages.wait()
            channel.has_messages.clear()
            while queue:
                count = 1 if one_at_a_time else len(queue)
                await comm.write([queue.popleft() for _ in range(count)], on_error="raise")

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
                mailbox.transit_times[number] = message.sent_at, self._now()
            mailbox.deliver(number, _unpack(message.piece))
            if message.needs_receipt:
                receipts.append(list(_Message("signal", message.run, message.numbers)))
        return receipts

    def _report_failure(self, peer: str) -> None:
        dask_internals.report_to_scheduler(self._worker, "link_failed", peer=peer)


def _unpack(packed: Any) -> Array | None:
    if isinstance(packed, bytes):
        return pickle.loads(packed)
    return np.asarray(packed) if isinstance(packed, np.ndarray) else packed
