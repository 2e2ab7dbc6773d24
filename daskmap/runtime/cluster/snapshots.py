"""What a persisted tensor remembers of its inputs, so that recovery reads the same data or none.

A small array is copied, and a large one is a reference and a hash. A function is pickled with the variables that it
refers to. A file or a store on disk is its path, sizes and timestamps, and a checkpoint at a URL has its ETags too. Any
other store at a URL cannot be recognised again. A persisted dask.array is its futures, for as long as the user keeps
the array or its Tensor.
"""

import weakref
from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass, replace
from typing import Any

from distributed import futures_of

from daskmap.errors import FormatError
from daskmap.io.dask_arrays import DaskSource
from daskmap.io.functions import PickledFunction
from daskmap.program.box import Box
from daskmap.program.program import TensorId
from daskmap.program.values import Source


class Gone(Exception):
    """An input cannot be had again. The message names it, and says why."""


@dataclass(frozen=True, slots=True)
class Snapshot:
    """The means to find an input again, and to tell whether it has changed."""

    name: str
    find: Callable[[], Source | None]
    stamp: Hashable
    retained: dict[Hashable, int]
    """The bytes that it keeps alive in this process, by the identity of their source."""

    @classmethod
    def of(cls, source: Source, most_bytes: int) -> "Snapshot":
        """Remember a source. It is referred to weakly if it takes over `most_bytes`, or holds the workers' memory."""
        kept = source.snapshot()
        name = str(source) if source.name else f"of shape {source.shape}"
        if kept.client_bytes > most_bytes or _holds_futures(kept):
            return cls(name, _weak_finder(kept), kept.stamp(), {})
        return cls(name, lambda: kept, kept.stamp(), {kept.identity: kept.client_bytes})

    def source(self) -> Source:
        """Return the source. Raises `Gone` if it has been dropped, cannot be read, or may have changed."""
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


def _holds_futures(source: Source) -> bool:
    return isinstance(source, DaskSource) and bool(futures_of(source.array))


def _weak_finder(source: Any) -> Callable[[], Source | None]:
    """Return a function that gives the source for as long as the user keeps its array, and None afterwards."""
    if not hasattr(source, "array"):
        return lambda: None
    if getattr(source, "cropped_from", None):
        return _crop_finder(*source.cropped_from)
    references = [weakref.ref(source.array)]
    if isinstance(source, DaskSource):  # Its `array` is a copy, which lives as long as the user's Tensor.
        references.append(source.original)
    without_array = replace(source, array=None)

    def find() -> Source | None:
        arrays = (reference() for reference in references)
        return next((replace(without_array, array=array) for array in arrays if array is not None), None)

    return find


def _crop_finder(uncropped: Source, box: Box) -> Callable[[], Source | None]:
    """Return a function that crops the source again, for as long as the user keeps its array."""
    find_uncropped = _weak_finder(uncropped)

    def find() -> Source | None:
        found = find_uncropped()
        return found.crop(box) if found else None

    return find


def snapshot_functions(functions: Mapping[TensorId, Callable[..., Any]]) -> dict[TensorId, Callable[..., Any]]:
    """Return users' functions as they are now, with the variables that they refer to."""
    return {tensor: PickledFunction.of(function) for tensor, function in functions.items()}
