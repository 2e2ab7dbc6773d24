"""Calls a function on placeholders, and keeps the expressions that it returns."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any

from daskmap.api.computable import Computable, FlatComputables
from daskmap.api.compute import as_computable
from daskmap.api.jit.signature import Call, Leaf, Signature
from daskmap.api.nests import Structure, flatten
from daskmap.api.tensor import Tensor
from daskmap.api.traced_numbers import NUMBER_TYPES, NumberTape
from daskmap.io.dask_arrays import DaskSource
from daskmap.io.placeholders import Placeholder, Trace
from daskmap.program.substitution import Substitution
from daskmap.program.values import Origin, Source, Storage, Value, View

_REMEDY = (
    "Use where() in place of `if`, use fori_loop or while_loop for a loop, name the argument in static_argnames, "
    "or return the Tensor and use its value outside."
)


class TracedFunction:
    """The expressions that a function gives for one key of its calls.

    Each of their inputs is a *slot*: a tensor argument, a number, or a constant that the function closes over.
    """

    def __init__(self, function: Callable[..., Any], name: str, signature: Signature, call: Call) -> None:
        self._trace = Trace(f"jit of {name}", _REMEDY)
        self._tape = NumberTape(self._trace)
        self._leaf_of: dict[Value, int] = {}
        """For the placeholder of each tensor argument, its position among the leaves."""
        with self._trace:
            named = enumerate(zip(call.leaves, call.paths(), strict=True))
            stand_ins = [self._stand_in(position, leaf, path) for position, (leaf, path) in named]
            try:
                returned = signature.call_with(function, call, stand_ins)
            except (TypeError, ValueError) as error:
                _blame_numbers(error, call)
                raise
            computables, self._structure = flatten_results(returned, name)
            self._results = FlatComputables(computables)

        values = dict.fromkeys(view.value for view in self._results.views)
        self.returned_leaves = {self._leaf_of[value] for value in values if value in self._leaf_of}
        """The tensor arguments that are results too."""
        self.outputs = [value for value in values if value not in self._leaf_of]
        """What the program computes: the other results, each once."""

        self.slots: list[Source] = []
        """The inputs that the outputs depend on, as the function saw them."""
        self.constants: dict[int, Source] = {}
        """For each slot that the function closes over, its data. A small array is copied."""
        self._slot_of: dict[Hashable, int] = {}
        finder = Substitution(self._add_slot)
        for value in self.outputs:
            finder.apply(value)
        self.argument_slots = {
            slot: self._leaf_of[each] for slot, each in enumerate(self.slots) if each in self._leaf_of
        }
        """For each slot that is a tensor argument, its position among the leaves."""

    def fill_slots(self, leaves: Sequence[Any]) -> list[Any]:
        """Return the value that each slot has in a call with these leaves."""
        numbers = self._tape.evaluate(leaves)
        values = []
        for slot, source in enumerate(self.slots):
            if slot in self.argument_slots:
                values.append(leaves[self.argument_slots[slot]].value)
            elif slot in self.constants:
                values.append(self.constants[slot])
            else:
                values.append(self._tape.source_for(source, numbers))
        return values

    def placeholders_like(self, sources: Sequence[Source]) -> list[Source]:
        """Return a new placeholder for each slot, which a plan takes to come from where its source does."""
        pairs = zip(self.slots, sources, strict=True)
        return [
            self._trace.placeholder(slot.shape, slot.dtype, slot.name, *expectation_of(source))
            for slot, source in pairs
        ]

    def outputs_on(self, inputs: Sequence[Value]) -> list[Value]:
        """Return the outputs as expressions of these inputs, one for each slot."""
        substitution = Substitution(lambda source: inputs[self._slot_of[source.identity]])
        return [substitution.apply(value) for value in self.outputs]

    def results_from(self, outputs: Sequence[Value], leaves: Sequence[Any]) -> Any:
        """Return the nest that the function returns, given the values of its outputs and the leaves of the call."""
        values = dict(zip(self.outputs, outputs, strict=True))
        views = []
        for view in self._results.views:
            value = values[view.value] if view.value in values else leaves[self._leaf_of[view.value]].value
            views.append(View(value, view.axes))
        return self._structure.rebuild(self._results.unflatten(views))

    def _stand_in(self, position: int, leaf: Leaf, path: str) -> Tensor:
        if not isinstance(leaf, View):
            return self._tape.add_argument(position, type(leaf), path)
        placeholder = self._trace.placeholder(leaf.value.shape, leaf.dtype, path)
        self._leaf_of[placeholder] = position
        return Tensor(View(placeholder, leaf.axes))

    def _add_slot(self, source: Source) -> Source:
        if source.identity in self._slot_of:
            return source
        if not isinstance(source, Placeholder):
            self.constants[len(self.slots)] = source.snapshot()
        elif source.trace is not self._trace:
            source.check()
        self._slot_of[source.identity] = len(self.slots)
        self.slots.append(source)
        return source


def expectation_of(source: Source) -> tuple[Origin, Storage | None, bool]:
    """Return all that a plan needs to know of an argument's data: its origin, its storage, and whether to crop it."""
    # What a crop of a dask.array takes depends on its own graph, which no placeholder knows.
    can_crop = source.can_crop and not isinstance(source, DaskSource)
    return source.origin, source.storage, can_crop


def flatten_results(returned: Any, name: str) -> tuple[list[Computable], Structure]:
    """Return the leaves of what a function has returned as lazy objects, and their structure."""
    items, structure = flatten(returned)
    computables = []
    for item, path in zip(items, structure.paths("result"), strict=True):
        try:
            computables.append(as_computable(item))
        except (TypeError, ValueError) as error:
            raise TypeError(
                f"{name} returned a {type(item).__name__} as its {path}. Under jit it can return only Tensors, arrays "
                "of numbers and numbers, in tuples, lists and dicts."
            ) from error
    return computables, structure


def _blame_numbers(error: Exception, call: Call) -> None:
    """Add a note that names the traced numbers. Code that needs a plain number fails on one in all sorts of ways."""
    paths = [path for leaf, path in zip(call.leaves, call.paths(), strict=True) if type(leaf) in NUMBER_TYPES]
    if paths and "static_argnames" not in str(error):
        error.add_note(
            f"daskmap: these numbers are traced, and have no value here: {', '.join(paths)}. If one of them is an "
            "axis, a count, a seed or a stencil's constant, name its parameter in static_argnames."
        )
