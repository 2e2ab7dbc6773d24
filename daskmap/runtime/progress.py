"""A progress bar for long runs."""

import math
import sys
import time
from typing import Any

_LONG = 2.0


class Progress:
    def __init__(self, wanted: bool | None) -> None:
        """With None, it appears only on a terminal, once the run has proved long."""
        on_terminal = wanted is None and sys.stderr is not None and sys.stderr.isatty()
        self._due = time.monotonic() + (0 if wanted else _LONG if on_terminal else math.inf)
        self._bar: Any = None

    def show(self, done: int, total: int) -> None:
        if self._bar is None and time.monotonic() >= self._due:
            from tqdm import tqdm

            self._bar = tqdm(desc="daskmap", total=total, initial=done, unit="task", dynamic_ncols=True)
        if self._bar is not None:
            self._bar.total = total
            self._bar.update(done - self._bar.n)

    def __enter__(self) -> "Progress":
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        if self._bar is not None:
            self._bar.n = self._bar.total if kind is None else self._bar.n
            self._bar.close()
