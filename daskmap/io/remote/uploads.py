"""Tracks this process's uploads, so that none of a failed write lands after its store has been cleaned up.

Only Zarr's event loop touches the state here, so it needs no lock.
"""

import asyncio
import uuid
from collections.abc import Callable, Coroutine
from typing import Any

from daskmap.errors import DaskmapError
from daskmap.io.remote.window import event_loop

GRACE_SECONDS = 10
"""How long a stopped draft's uploads may go on. One that is cut off might still be stored a moment later."""

_in_flight: dict[asyncio.Task[None], str] = {}
"""The draft of each upload."""
_stopped: set[str] = set()
"""The drafts whose uploads are refused."""


def new_draft_id() -> str:
    """Return a name for the uploads of one write."""
    return uuid.uuid4().hex[:12]


async def upload(draft_id: str, place: object, send: Callable[[], Coroutine[Any, Any, None]]) -> None:
    """Write an object, unless its draft has been stopped. Cancelling this leaves the request to `stop_uploads`."""
    if draft_id in _stopped:
        raise DaskmapError(f"the write to {place} has been given up")
    task = asyncio.create_task(send())
    _in_flight[task] = draft_id
    task.add_done_callback(_forget)
    await asyncio.wait([task])
    task.result()


def _forget(task: asyncio.Task[None]) -> None:
    del _in_flight[task]
    if not task.cancelled():
        task.exception()  # Otherwise asyncio logs the error of each upload that nothing waits for any more.


async def stop_uploads(draft_id: str) -> None:
    """Refuse the draft's further uploads, and wait for those in flight. Any event loop may await this."""
    loop = await asyncio.to_thread(event_loop)
    await asyncio.wrap_future(asyncio.run_coroutine_threadsafe(_stop(draft_id), loop))


async def _stop(draft_id: str) -> None:
    _stopped.add(draft_id)
    tasks = [task for task, owner in _in_flight.items() if owner == draft_id]
    if tasks:
        await asyncio.wait(tasks, timeout=GRACE_SECONDS)
    for task in tasks:
        task.cancel()
