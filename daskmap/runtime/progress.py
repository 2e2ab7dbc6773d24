"""A progress bar for long runs, on a terminal or in a notebook."""

import contextvars
import math
import sys
import time
from typing import Any

_LONG = 2.0
_REFRESH = 0.1
"""Seconds."""


def _in_a_notebook() -> bool:
    return "IPython" in sys.modules and hasattr(sys.modules["IPython"].get_ipython(), "kernel")


class _Display:
    """As much of tqdm as is used here. Its own bar for notebooks needs ipywidgets, and JavaScript."""

    def __init__(self, total: int, initial: int) -> None:
        self.total, self.n, self._start = total, initial, time.monotonic()
        self._drawn = self._start
        self._handle = sys.modules["IPython"].display.display(self, display_id=True)

    def __repr__(self) -> str:
        return f"daskmap: {self.n:,} of {self.total:,} tasks, {time.monotonic() - self._start:.1f} s"

    def _repr_html_(self) -> str:
        return f'<progress class="daskmap-progress" value="{self.n}" max="{self.total}"></progress> {self}'

    def update(self, count: int) -> None:
        self.n += count
        if time.monotonic() - self._drawn > _REFRESH:
            self.close()

    def close(self) -> None:
        self._handle.update(self)
        self._drawn = time.monotonic()


class Progress:
    def __init__(self, wanted: bool | None) -> None:
        """With None, it appears only where someone watches, once the run has proved long."""
        is_watched = wanted is None and (_in_a_notebook() or (sys.stderr is not None and sys.stderr.isatty()))
        self._due = time.monotonic() + (0 if wanted else _LONG if is_watched else math.inf)
        self._bar: Any = None
        # News comes in the client's own thread, whose output a notebook would give to the cell that started it.
        self._context = contextvars.copy_context()

    def show(self, done: int, total: int) -> None:
        if time.monotonic() >= self._due:
            self._context.copy().run(self._draw, done, total)

    def _draw(self, done: int, total: int) -> None:
        if self._bar is None and _in_a_notebook():
            self._bar = _Display(total, done)
        elif self._bar is None:
            from tqdm import tqdm

            self._bar = tqdm(desc="daskmap", total=total, initial=done, unit="task", dynamic_ncols=True)
        self._bar.total = total
        self._bar.update(done - self._bar.n)

    def __enter__(self) -> "Progress":
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        if self._bar is not None:
            self._bar.n = self._bar.total if kind is None else self._bar.n
            self._bar.close()
