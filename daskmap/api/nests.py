"""Takes nests of tuples, named tuples, lists and dicts apart, and puts them together again.

Anything else is a leaf, except None, which is a nest without leaves.
"""

from collections import OrderedDict
from collections.abc import Hashable, Iterable, Iterator
from typing import Any, NamedTuple

_NONE = type(None)


class Structure(NamedTuple):
    """A nest without its leaves. It is hashable, and equal for nests of the same containers and keys."""

    kind: type | None
    """The type of the container, or None for a leaf."""
    keys: tuple[Hashable, ...] = ()
    """The keys of a dict, in its order."""
    children: tuple["Structure", ...] = ()

    def rebuild(self, leaves: Iterable[Any]) -> Any:
        """Return a nest of this structure that holds these leaves."""
        return self._rebuild(iter(leaves))

    def paths(self, root: str) -> list[str]:
        """Return how Python code would reach each leaf of a nest called `root`, such as `state[0]['x']`."""
        if self.kind is None:
            return [root]
        steps = zip(self._steps(), self.children, strict=True)
        return [path for step, child in steps for path in child.paths(root + step)]

    def leaves_of(self, nest: Any, root: str) -> list[Any]:
        """Return the leaves of a nest that must have this structure, though its dicts may have another order.

        A `TypeError` says where in `root` the two differ.
        """
        _, found = flatten(nest)
        is_alike = found.kind is self.kind and len(found.children) == len(self.children)
        if not is_alike or set(found.keys) != set(self.keys):
            raise TypeError(f"{root} should be {self._describe()}, but is {found._describe()}")
        if self.kind is None:
            return [nest]
        items = [nest[key] for key in self.keys or range(len(self.children))]
        leaves = []
        for step, child, item in zip(self._steps(), self.children, items, strict=True):
            leaves += child.leaves_of(item, root + step)
        return leaves

    def _rebuild(self, leaves: Iterator[Any]) -> Any:
        kind: Any = self.kind
        if kind is None:
            return next(leaves)
        if kind is _NONE:
            return None
        items = [child._rebuild(leaves) for child in self.children]
        if issubclass(kind, dict):
            return kind(zip(self.keys, items, strict=True))
        return kind(*items) if hasattr(kind, "_fields") else kind(items)

    def _steps(self) -> list[str]:
        """Return the text that leads from the container to each of its children."""
        if fields := getattr(self.kind, "_fields", None):
            return [f".{field}" for field in fields]
        return [f"[{key!r}]" for key in self.keys or range(len(self.children))]

    def _describe(self) -> str:
        if self.kind is None:
            return "a single value"
        if self.kind is _NONE:
            return "None"
        if issubclass(self.kind, dict):
            return f"a {self.kind.__name__} with the keys {list(self.keys)}"
        return f"a {self.kind.__name__} of length {len(self.children)}"


_LEAF = Structure(None)


def flatten(nest: Any) -> tuple[list[Any], Structure]:
    """Return the leaves of a nest, depth first, and its structure."""
    leaves: list[Any] = []
    structure = _collect(nest, leaves)
    return leaves, structure


def _collect(nest: Any, leaves: list[Any]) -> Structure:
    """Append the nest's leaves to the list, and return its structure."""
    if isinstance(nest, tuple | list):
        plain = tuple if isinstance(nest, tuple) else list
        kind = type(nest) if hasattr(nest, "_fields") else plain
        return Structure(kind, (), tuple([_collect(item, leaves) for item in nest]))
    if isinstance(nest, dict):
        mapping = OrderedDict if isinstance(nest, OrderedDict) else dict
        return Structure(mapping, tuple(nest), tuple([_collect(item, leaves) for item in nest.values()]))
    if nest is None:
        return Structure(_NONE)
    leaves.append(nest)
    return _LEAF
