"""The arguments of `compute`, `persist` and `plan` as Views, and their results in the arguments' own forms."""

from collections.abc import Iterable, Sequence
from typing import Any

from daskmap.api.creation import asarray
from daskmap.api.tensor import Tensor, TensorLike, view_of
from daskmap.api.wrapper import Wrapper
from daskmap.io.sparse import is_sparse
from daskmap.program.values import View


def lazily(given: TensorLike) -> TensorLike:
    """A Tensor for a sparse array, and anything else as it is."""
    return asarray(given) if is_sparse(given) else given


class Opened:
    def __init__(self, tensors: Sequence[TensorLike]) -> None:
        parts = [each._opened() if isinstance(each, Wrapper) else (each, None) for each in map(lazily, tensors)]
        self.views = [view_of(data) for data, _ in parts]
        self._wraps = [wrap for _, wrap in parts]

    def closed(self, results: Iterable[Any]) -> tuple[Any, ...]:
        """Each result is an array or a View."""
        made = (Tensor(each) if isinstance(each, View) else each for each in results)
        return tuple(wrap(each) if wrap else each for wrap, each in zip(self._wraps, made, strict=True))


def views_of(tensors: Any) -> list[View]:
    """Of None, one tensor, or a list or tuple of them."""
    return [] if tensors is None else Opened(tensors if isinstance(tensors, list | tuple) else [tensors]).views
