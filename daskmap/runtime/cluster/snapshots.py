"""What a persisted tensor remembers of its inputs, so that recovery reads the same data or none."""

import weakref
from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass, replace
from typing import Any

from distributed import futures_of

from daskmap.errors import FormatError
from daskmap.io.dask_arrays import DaskSource
from daskmap.io.functions import Pickled
from daskmap.program.program import TensorId
from daskmap.program.values import Source


class Gone(Exception):
    """An input cannot be had again. The message names it, and says why."""


@dataclass(frozen=True, slots=True)
class Snapshot:
    name: str
    find: Callable[[], Source | None]
    stamp: Hashable
    retained: dict[Hashable, int]
    """Bytes that it keeps alive in this process, by their owner."""

    @classmethod
    def of(cls, source: Source, most_bytes: int) -> "Snapshot":
        """What is larger than that, or holds the workers' memory, lasts only as long as the user keeps it."""
        kept = source.snapshot()
        if kept.client_bytes <= most_bytes and not (isinstance(kept, DaskSource) and futures_of(kept.array)):
            return cls(str(source), lambda: kept, kept.stamp(), {kept.identity: kept.client_bytes})
        return cls(str(source), _weakly(kept), kept.stamp(), {})

    def source(self) -> Source:
        if (source := self.find()) is None:
            raise Gone(f"its input {self.name} is no longer held by the program")
        try:
            source.check()
            has_changed = source.stamp() != self.stamp
        except (OSError, FormatError) as error:
            raise Gone(f"its input {self.name} can no longer be read: {error}") from None
        if has_changed:
            raise Gone(f"its input {self.name} has changed since, or may have")
        return source


def _weakly(source: Any) -> Callable[[], Source | None]:
    if not hasattr(source, "array"):
        return lambda: None
    array = source.original if isinstance(source, DaskSource) else weakref.ref(source.array)
    shell = replace(source, array=None)
    return lambda: None if (alive := array()) is None else replace(shell, array=alive)


def snapshot_functions(functions: Mapping[TensorId, Callable[..., Any]]) -> dict[TensorId, Callable[..., Any]]:
    """Return users' functions as they are now, with the variables that they refer to."""
    return {tensor: Pickled.of(function) for tensor, function in functions.items()}
