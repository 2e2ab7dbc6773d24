"""Work that goes on beside a device's kernels, in a thread of its own, and on a GPU in a stream of its own."""

import contextlib
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from typing import Any

import numpy as np

from daskmap.kernels.arrays import namespace, synchronize
from daskmap.runtime.mailbox import Mailbox


@cache
def _stream(gpu_number: int, purpose: str) -> Any:
    """Return a stream that lasts as long as the process, since CuPy's pool keeps free memory apart for each stream.

    It does not wait for the default stream, which UCXX synchronises in the event loop before each message.
    """
    return namespace(gpu=True).cuda.Stream(non_blocking=True)


def mark(gpu: bool) -> Any:
    """Return an event that follows all that this thread has queued on its GPU, or None on a CPU."""
    return namespace(gpu).cuda.get_current_stream().record() if gpu else None


@contextlib.contextmanager
def own_stream(gpu: bool, purpose: str, after: Any) -> Iterator[None]:
    """On a GPU, queue the block's work on the stream for this purpose, behind an event. Wait for it at the end."""
    if not gpu:
        yield
        return
    with _stream(namespace(gpu).cuda.runtime.getDevice(), purpose) as stream:
        stream.wait_event(after)
        try:
            yield
        finally:
            synchronize(gpu)


class Lane:
    """Runs jobs one after another in the background. It starts its thread at the first job."""

    def __init__(self, purpose: str, gpu: bool) -> None:
        self._purpose = purpose
        self._gpu = gpu
        self._thread: ThreadPoolExecutor | None = None

    def submit(self, work: Callable[[], Any], then: Callable[[Any], None], mailbox: Mailbox) -> None:
        """Do the work once the kernels queued so far have ended, and pass on its result. An error fails the run."""
        gpu = self._gpu
        after = mark(gpu)
        device = namespace(gpu).cuda.Device() if gpu else contextlib.nullcontext()

        def job() -> None:
            if mailbox.error:
                return
            try:
                with device, own_stream(gpu, self._purpose, after), np.errstate(all="ignore"):
                    result = work()
                then(result)
            except BaseException as error:
                mailbox.fail(error)

        self._thread = self._thread or ThreadPoolExecutor(1, f"daskmap-{self._purpose}")
        self._thread.submit(job)

    def close(self) -> None:
        """Wait for the jobs. Those of a failed run that have not begun are skipped."""
        if self._thread:
            self._thread.shutdown()


class Lanes:
    """A device's background work. As a context manager, it waits for that at the end."""

    def __init__(self, gpu: bool) -> None:
        self.storage = Lane("storage", gpu)
        self.sends = Lane("sends", gpu)
        """On a GPU, a piece waits here for the kernel that makes it, and is copied to the host if it must be."""

    def __enter__(self) -> "Lanes":
        return self

    def __exit__(self, *_: object) -> None:
        self.storage.close()
        self.sends.close()
