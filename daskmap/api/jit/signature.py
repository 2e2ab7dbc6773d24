"""Splits the arguments of a call into static and traced ones, and finds the key under which its trace is cached."""

import inspect
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from daskmap.api.computable import Computable
from daskmap.api.inputs import asarray
from daskmap.api.nests import Structure, flatten
from daskmap.api.symmetry.tensor import SymmetricTensor, with_form
from daskmap.api.tensor import Tensor, view_of
from daskmap.api.traced_numbers import NUMBER_TYPES, Number, TracedNumber
from daskmap.io.placeholders import is_tracing
from daskmap.io.symmetry import Form
from daskmap.kernels.arrays import is_sparse
from daskmap.program.values import View

Leaf = View | Number
"""A traced argument: the expression of a tensor, or a Python number."""

_Parameter = inspect.Parameter
_ANY_ARGUMENTS = inspect.Signature(
    [_Parameter("args", _Parameter.VAR_POSITIONAL), _Parameter("kwargs", _Parameter.VAR_KEYWORD)]
)


class Call(NamedTuple):
    """The arguments of one call."""

    bound: inspect.BoundArguments
    structures: Mapping[str, Structure]
    """The structure of each traced argument, by its name."""
    leaves: Sequence[Leaf]
    """The leaves of all the traced arguments."""
    forms: Sequence[Form | None]
    """For each leaf that is the stored elements of a symmetric Tensor, the form of that."""
    key: Hashable
    """It is equal for calls that can share a trace."""

    def paths(self) -> list[str]:
        """Return a name for each leaf."""
        return [path for name, structure in self.structures.items() for path in structure.paths(name)]


class Signature:
    """The parameters of a function, of which some are static."""

    def __init__(self, function: Callable[..., Any], name: str, static_argnames: str | Iterable[str]) -> None:
        try:
            self._signature = inspect.signature(function)
        except ValueError:  # Some functions that are written in C have none.
            self._signature = _ANY_ARGUMENTS
        self._name = name
        parameters = self._signature.parameters.values()
        self._keywords = next((each.name for each in parameters if each.kind is each.VAR_KEYWORD), None)
        """The name of `**kwargs`, if the function has that."""
        self.static_names = self._check_names(static_argnames)
        static_parameters = (each for each in parameters if each.name in self.static_names)
        self._defaults = {each.name: each.default for each in static_parameters if each.default is not each.empty}

    def split(self, arguments: Sequence[Any], keywords: Mapping[str, Any], is_method: bool) -> Call:
        """Check a call's arguments, and take them apart. The first argument of a method is left out of the key."""
        try:
            bound = self._signature.bind(*arguments, **keywords)
        except TypeError as error:
            raise TypeError(f"{self._name}(): {error}") from None
        named = self._by_name(bound)
        if is_method:
            named.pop(next(iter(self._signature.parameters)), None)
        static = {name: named.pop(name) for name in self.static_names if name in named}
        static_key = tuple([self._static_key(*each) for each in sorted((self._defaults | static).items())])

        structures = {}
        leaves: list[Leaf] = []
        forms: list[Form | None] = []
        for name, nest in named.items():
            items, structures[name] = flatten(nest)
            forms += [item._form if isinstance(item, SymmetricTensor) else None for item in items]
            for position, item in enumerate(items):
                try:
                    leaves.append(_as_leaf(item))
                except (TypeError, ValueError) as error:
                    raise self._untraceable(name, structures[name].paths(name)[position], item) from error
        key = (static_key, tuple(structures.items()), tuple(map(_describe, leaves)), tuple(forms))
        return Call(bound, structures, leaves, forms, key)

    def call_with(self, function: Callable[..., Any], call: Call, leaves: Iterable[Any]) -> Any:
        """Call the function with these leaves in place of the call's own."""
        arguments = dict(call.bound.arguments)
        keywords = dict(arguments.get(self._keywords or "", {}))
        if self._keywords:
            arguments[self._keywords] = keywords
        remaining = (
            with_form(form, view_of(leaf)) if form else leaf for leaf, form in zip(leaves, call.forms, strict=True)
        )
        for name, structure in call.structures.items():
            target = keywords if name in keywords else arguments
            target[name] = structure.rebuild(remaining)
        bound = inspect.BoundArguments(self._signature, arguments)
        return function(*bound.args, **bound.kwargs)

    def _by_name(self, bound: inspect.BoundArguments) -> dict[str, Any]:
        """Return the arguments that were given, with those in `**kwargs` under their own names."""
        named = dict(bound.arguments)
        if self._keywords in named:
            named |= named.pop(self._keywords)
        return named

    def _check_names(self, static_argnames: str | Iterable[str]) -> tuple[str, ...]:
        is_several = isinstance(static_argnames, Iterable) and not isinstance(static_argnames, str)
        names: tuple[Any, ...] = tuple(static_argnames) if is_several else (static_argnames,)
        for name in names:
            if not isinstance(name, str):
                raise TypeError(f"static_argnames takes the names of parameters, not {name!r}")
            if name not in self._signature.parameters and not self._keywords:
                known = ", ".join(self._signature.parameters) or "none"
                raise ValueError(f"static_argnames has {name!r}, but the parameters of {self._name} are: {known}")
        return names

    def _static_key(self, name: str, value: Any) -> tuple[Any, ...]:
        try:
            hash(value)
        except TypeError:
            raise TypeError(
                f"{name} is a static argument of {self._name}, so it must be hashable, and this "
                f"{type(value).__name__} is not. Pass a tuple for a list, and leave arrays out of static_argnames."
            ) from None
        items, structure = flatten(value)
        # A function can tell apart what == does not: 1 from 1.0 and True, and 0.0 from -0.0.
        typed = [(type(item), repr(item) if isinstance(item, float | complex) else item) for item in items]
        return name, type(value), structure, tuple(typed)

    def _untraceable(self, name: str, path: str, item: Any) -> TypeError:
        if is_sparse(item):
            problem = "is sparse, and a plan depends on where its entries are. Let the function close over it."
        elif isinstance(item, Computable):
            problem = f"is a {type(item).__name__}. Pass its .data, or let the function close over it."
        else:
            problem = (
                f"is a {type(item).__name__}, where only Tensors, arrays of numbers and numbers can be traced, in "
                f"tuples, lists and dicts. To trace anew for each value of it, pass static_argnames={name!r} to jit."
            )
        return TypeError(f"the argument {path} of {self._name} {problem}")


def _as_leaf(item: Any) -> Leaf:
    if type(item) is Tensor:
        return item._view
    if isinstance(item, SymmetricTensor):
        return item._flatten()[0]
    if type(item) in NUMBER_TYPES or (isinstance(item, TracedNumber) and is_tracing()):
        return item
    if is_sparse(item):
        raise TypeError("a sparse tensor has no placeholder")
    return view_of(asarray(item))  # The call reads it at once, so it needs no watching.


def _describe(leaf: Leaf) -> tuple[Any, ...] | type:
    """Return all that a trace can learn of a leaf. Ops read stored values, so the order of a view's axes counts."""
    if isinstance(leaf, View):
        return leaf.value.shape, leaf.axes, leaf.value.dtype
    return type(leaf)
