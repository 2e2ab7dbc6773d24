"""Collections that keep their elements in one tensor, and are planned and run as it is."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, Self


class Wrapper(ABC):
    @abstractmethod
    def _opened(self) -> tuple[Any, Callable[[Any], Any]]:
        """Its elements, and a function that gives the same collection around others."""

    def _kept(self, options: Any) -> Self | None:
        """Its persisted form, if that takes no run."""
        return None
