"""Which Tensors may be assigned into.

An expression never changes. A Tensor is a handle on one, and an assignment points that handle, and no other, at a new
expression. Where NumPy would also change another array, the assignment is refused.
"""

import weakref
from typing import Any, Self

from daskmap.api.computable import Computable
from daskmap.io.placeholders import current_trace
from daskmap.program.op import DType


class Handle(Computable):
    """The part of `Tensor` that knows which other Tensors it is a view of, in NumPy's sense."""

    __slots__ = ("__weakref__", "_parents", "_trace")

    def __init__(self) -> None:
        self._parents: tuple[weakref.ref[Handle], ...] = ()
        """Those that it is a view of. One that nobody holds does not count, so `zeros(6).reshape(2, 3)` is no view."""
        self._trace = current_trace()

    @property
    def shape(self) -> tuple[int, ...]:
        raise NotImplementedError

    @property
    def dtype(self) -> DType:
        raise NotImplementedError

    def copy(self) -> Self:
        raise NotImplementedError

    def todense(self) -> "Handle":
        raise NotImplementedError

    def __setitem__(self, key: Any, value: Any) -> None:
        raise NotImplementedError

    def _as_view_of(self, parent: "Handle") -> Self:
        """Mark this new Tensor as a view of the parent, and of all that the parent is a view of."""
        ancestors = [each for each in parent._parents if each() is not None]
        self._parents = (*ancestors, weakref.ref(parent))
        return self

    def _check_assignable(self) -> None:
        """Raise if an assignment would not do what it does in NumPy."""
        if any(parent() is not None for parent in self._parents):
            raise TypeError(
                "this Tensor is a view of another, such as a slice or a transpose, and assigning into it would not "
                "change that parent. Assign into the parent with one index, as t[i, j] = v for t[i][j] = v. "
                "To change only this one, call copy() on it first."
            )
        trace = current_trace()
        if trace and trace is not self._trace:
            raise TypeError(
                f"{trace.subject} assigns into a Tensor from outside, which would happen only once, as it is traced. "
                "Pass that Tensor as an argument or in the state, and return it. Or assign into its copy()."
            )
