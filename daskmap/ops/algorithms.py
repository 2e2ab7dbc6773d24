"""Operations that have several algorithms, such as one for an axis that fits a device and one for a longer axis.

A *recipe* lists an operation's algorithms, and the mapper picks one once it knows the machine and the budget.
"""

from collections.abc import Hashable, Sequence
from functools import cached_property
from typing import Any, Protocol, runtime_checkable
from weakref import WeakValueDictionary

from daskmap.ops.movement import materialise
from daskmap.program.access import axes_with
from daskmap.program.values import Algorithm, AlgorithmAlternatives, Choice, Value, View


class Recipe(Hashable, Protocol):
    """An operation without its operands. It is a frozen dataclass, and equal ones compute the same."""

    def algorithms(self, *operands: Any, **keywords: Any) -> Sequence[Algorithm]:
        """Return the algorithms for these Views, from the one with fewest steps to the one with smallest tasks.

        All give results of the same shapes and dtypes. Only the first may itself call `by_best_algorithm`.
        """


@runtime_checkable
class Advising(Protocol):
    """A recipe that knows of a way out if a result is too large."""

    def advice(self, position: int, *operands: View) -> str: ...


def by_best_algorithm(recipe: Recipe, *operands: View) -> list[View]:
    """Return the results of an operation, by whichever of its algorithms the mapper picks."""
    choice = _RecipeChoice(recipe, operands)
    if len(choice.algorithms) == 1:
        return list(choice.first_views)
    return [
        View(AlgorithmAlternatives(view.value.shape, view.dtype, choice, position), view.axes)
        for position, view in enumerate(choice.first_views)
    ]


class _RecipeChoice(Choice):
    """Builds each algorithm when it is first asked for."""

    def __init__(self, recipe: Recipe, operands: Sequence[View]) -> None:
        self.recipe: Recipe = recipe
        self.operands = tuple(operands)
        self.algorithms = tuple(recipe.algorithms(*operands))
        self._results: dict[int, list[Value]] = {}
        self._rebuilt: WeakValueDictionary[tuple[int, ...], Choice] = WeakValueDictionary()

    @cached_property
    def first_views(self) -> Sequence[View]:
        return self.algorithms[0].build()

    def results(self, number: int) -> Sequence[Value]:
        if number not in self._results:
            views = self.algorithms[number].build() if number else self.first_views
            self._results[number] = list(map(_stored_like, views, self.first_views))
        return self._results[number]

    def on(self, values: Sequence[Value]) -> Choice:
        # Each result asks for this. They must get one Choice, since equal loops are not merged as equal steps are.
        views = [View(value, old.axes) for value, old in zip(values, self.operands, strict=True)]
        key = tuple(map(id, values))
        choice = self._rebuilt.get(key) or _RecipeChoice(self.recipe, views)
        self._rebuilt[key] = choice
        return choice

    def advice(self, position: int) -> str:
        return self.recipe.advice(position, *self.operands) if isinstance(self.recipe, Advising) else ""


def _stored_like(view: View, model: View) -> Value:
    """Return the view's elements in a value whose axes lie as those of the model's value do."""
    assert (view.shape, view.dtype) == (model.shape, model.dtype)
    stored_axes = range(len(model.value.shape))
    return materialise(view.select(axes_with(stored_axes, model.axes))).value
