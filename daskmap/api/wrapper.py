"""Collections that keep their elements in one tensor, and are planned and run as it is."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from typing import Any, Self


class Wrapper(ABC):
    @property
    @abstractmethod
    def data(self) -> Any: ...

    @abstractmethod
    def _around(self, data: Any) -> Self:
        """The same collection, with these elements."""

    def _kept(self, options: Any) -> Self | None:
        """Its persisted form, if that takes no run."""
        return None


def unwrapped(given: Any) -> Any:
    return given.data if isinstance(given, Wrapper) else given


def rewrapped(given: Sequence[Any], results: Iterable[Any]) -> tuple[Any, ...]:
    return tuple(x._around(made) if isinstance(x, Wrapper) else made for x, made in zip(given, results, strict=True))
