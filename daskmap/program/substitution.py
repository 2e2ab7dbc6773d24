"""Rebuilds an expression graph on other inputs."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from daskmap.program.values import (
    AlgorithmAlternatives,
    Excerpt,
    Loop,
    LoopResult,
    OpResult,
    PathAlternatives,
    Source,
    Value,
    View,
    operands_of,
)
from daskmap.program.walk import post_order


class Substitution:
    """Replaces each source by a value of the same shape and dtype. Shared subexpressions stay shared."""

    def __init__(self, replacement_for: Callable[[Source], Value], known: Mapping[Value, Value] | None = None) -> None:
        """`replacement_for` is called once for each source. Of an excerpt, it gets the source of the small box.

        `known` has the values whose replacements are settled, and which are not looked into.
        """
        self._replacement_for = replacement_for
        self._rebuilt = dict(known or {})
        self._loops: dict[Loop, Loop] = {}

    def apply(self, root: Value) -> Value:
        """Return the value as it follows from the replacements."""
        for value, operands in post_order(root, self._enter, self._rebuilt):
            self._rebuilt[value] = self._rebuild(value, [self._rebuilt[each] for each in operands])
        return self._rebuilt[root]

    def _enter(self, value: Value) -> Sequence[Value]:
        """Return the operands of a value that the walk has come to. A loop first gets its new placeholders."""
        if isinstance(value, LoopResult):
            self._renew_placeholders(value.loop)
        return _operands(value)

    def _renew_placeholders(self, loop: Loop) -> None:
        """Give the new loop placeholders of its own, since it may stand beside the old one in a program."""
        for placeholder in loop.current:
            if placeholder not in self._rebuilt:
                self._rebuilt[placeholder] = replace(placeholder)

    def _rebuild_loop(self, loop: Loop) -> Loop:
        def rebuilt(values: Sequence[Value]) -> list[Any]:
            return [self._rebuilt[value] for value in values]

        if loop not in self._loops:
            self._loops[loop] = Loop.of(
                first=rebuilt(loop.first),
                current=rebuilt(loop.current),
                following=rebuilt(loop.following),
                trips=loop.trips,
                tests=rebuilt(loop.tests),
            )
        return self._loops[loop]

    def _rebuild(self, value: Value, operands: Sequence[Value]) -> Value:
        if isinstance(value, Source):
            return self._replacement_for(value)
        if isinstance(value, OpResult):
            return replace(value, inputs=tuple(operands))
        if isinstance(value, PathAlternatives):
            return replace(
                value,
                default=operands[0],
                others=lambda: [self.apply(path) for path in value.paths[1:]],
                operands=tuple(View(self._rebuilt[view.value], view.axes) for view in value.operands),
            )
        if isinstance(value, AlgorithmAlternatives):
            return value.on(operands)
        if isinstance(value, LoopResult):
            return replace(value, loop=self._rebuild_loop(value.loop))
        return operands[0]


def _operands(value: Value) -> Sequence[Value]:
    if isinstance(value, PathAlternatives):
        return (value.default,)
    return (value.cropped,) if isinstance(value, Excerpt) else operands_of(value)
