"""Progress for long runs and long planning, on a terminal or in a notebook."""

import contextvars
import math
import sys
import time
from typing import Any

_LONG_RUN_SECONDS = 2.0
"""After this many seconds, a run shows a bar without being asked to."""
_REFRESH_SECONDS = 0.1


def _is_in_notebook() -> bool:
    return "IPython" in sys.modules and hasattr(sys.modules["IPython"].get_ipython(), "kernel")


def _delay_seconds(wanted: bool | None) -> float:
    """Return how long a run goes on before its bar appears."""
    if wanted:
        return 0
    if wanted is not None:
        return math.inf
    is_watched = _is_in_notebook() or (sys.stderr is not None and sys.stderr.isatty())
    return _LONG_RUN_SECONDS if is_watched else math.inf


class _NotebookBar:
    """A bar with as much of tqdm's interface as is used here. tqdm's own needs ipywidgets and JavaScript."""

    def __init__(self, total: int, initial: int) -> None:
        self.total = total
        self.n = initial
        self._start = time.monotonic()
        self._drawn = self._start
        self._handle = sys.modules["IPython"].display.display(self, display_id=True)

    def __repr__(self) -> str:
        return f"daskmap: {self.n:,} of {self.total:,} tasks, {time.monotonic() - self._start:.1f} s"

    def _repr_html_(self) -> str:
        return f'<progress class="daskmap-progress" value="{self.n}" max="{self.total}"></progress> {self}'

    def update(self, count: int) -> None:
        self.n += count
        if time.monotonic() - self._drawn > _REFRESH_SECONDS:
            self.close()

    def close(self) -> None:
        self._handle.update(self)
        self._drawn = time.monotonic()


class Progress:
    """The progress bar of one run. As a context manager, it closes the bar when the run ends."""

    def __init__(self, wanted: bool | None) -> None:
        """If `wanted` is None, the bar appears only on a terminal or in a notebook, once the run has proved long."""
        self._due = time.monotonic() + _delay_seconds(wanted)
        self._bar: Any = None
        # Updates come in the client's thread, whose output a notebook would give to the cell that started it.
        self._context = contextvars.copy_context()

    def show(self, done: int, total: int) -> None:
        """Report that so many tasks are done. Nothing is drawn until the bar is due."""
        if time.monotonic() >= self._due:
            self._context.copy().run(self._draw, done, total)

    def _draw(self, done: int, total: int) -> None:
        if self._bar is None and _is_in_notebook():
            self._bar = _NotebookBar(total, done)
        elif self._bar is None:
            from tqdm import tqdm

            self._bar = tqdm(desc="daskmap", total=total, initial=done, unit="task", dynamic_ncols=True)
        self._bar.total = total
        self._bar.update(done - self._bar.n)

    def __enter__(self) -> "Progress":
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        if self._bar is not None:
            if kind is None:
                self._bar.n = self._bar.total
            self._bar.close()


class PlanningProgress:
    """A line that says what the mapper is doing. As a context manager, it clears the line when planning ends."""

    def __init__(self, wanted: bool | None) -> None:
        """The line appears only once planning has proved long; if `wanted` is None, only where someone is watching."""
        self._wanted = wanted
        self._start = time.monotonic()
        self._due = self._start + _LONG_RUN_SECONDS
        self._line: Any = None

    def show(self, stage: str, done: int, total: int) -> None:
        now = time.monotonic()
        if now < self._due:
            return
        if math.isinf(_delay_seconds(self._wanted)):
            self._due = math.inf
            return
        self._due = now + _REFRESH_SECONDS
        self._draw(f"daskmap: planning for {now - self._start:.0f} s; {stage}, {done + 1:,} of {total:,}")

    def _draw(self, text: str) -> None:
        if not _is_in_notebook():
            from tqdm import tqdm

            if self._line is None:
                self._line = tqdm(bar_format="{desc}", leave=False, dynamic_ncols=True)
            self._line.set_description_str(text)
        elif self._line is None:
            self._line = sys.modules["IPython"].display.display({"text/plain": text}, raw=True, display_id=True)
        else:
            self._line.update({"text/plain": text}, raw=True)

    def __enter__(self) -> "PlanningProgress":
        return self

    def __exit__(self, *_: object) -> None:
        if self._line is not None and _is_in_notebook():
            self._draw("")
        elif self._line is not None:
            self._line.close()
