"""Fourier transforms: which axes each step takes, so that the mapper's transposes lie between the steps.

A task holds about six times its points: all of them, a slab, or one lane. Which axis the slabs leave out depends on how
the operand lies.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial

from daskmap.kernels.fft.transform import Kind, Transform
from daskmap.ops.algorithms import by_best_algorithm
from daskmap.ops.fft.long_axes import Method, methods_for
from daskmap.ops.fft.steps import lane_bytes, transform_step
from daskmap.ops.lanes import MAX_SHORT_LANE, count_lanes, viewed_like, with_stored_axes
from daskmap.program.box import Shape
from daskmap.program.values import Algorithm, View

_MAX_SLAB_VARIANTS = 3


def fourier_transform(view: View, transform: Transform) -> View:
    """Return the transform of a view that is not empty, and has no more points than the transform takes."""
    view, axes = with_stored_axes(view, transform.axes)
    stored = replace(transform, axes=axes)
    (result,) = by_best_algorithm(Fourier(stored), View.of(view.value))
    return viewed_like(result, view)


@dataclass(frozen=True, slots=True)
class Fourier:
    """The recipe of a transform: in one step, in two on slabs, in one for each axis, or with long axes cut too."""

    transform: Transform

    def algorithms(self, view: View) -> list[Algorithm]:
        transform = self.transform
        algorithms = [_in_steps(view, [transform])]
        if transform.points <= MAX_SHORT_LANE:
            return algorithms
        for number, steps in enumerate(self._slabs()):
            algorithms.append(replace(_in_steps(view, steps), is_rival=number > 0))
        pencils = [transform.along([axis]) for axis in transform.axis_order()]
        if len(pencils) > 2:
            algorithms.append(_in_steps(view, pencils))
        return [*algorithms, *_with_long_axes_cut(view, pencils)]

    def _slabs(self) -> list[tuple[Transform, Transform]]:
        """Return pairs of steps, of which one takes a single axis. Which is best depends on how the operand lies."""
        transform = self.transform
        pairs = []
        for axis in sorted(transform.axes)[:_MAX_SLAB_VARIANTS] if len(transform.axes) > 1 else ():
            alone = transform.along([axis])
            rest = transform.along([other for other in transform.axes if other != axis])
            is_alone_first = alone.kind is Kind.FROM_REAL or rest.kind is Kind.TO_REAL
            pairs.append((alone, rest) if is_alone_first else (rest, alone))
        return list(dict.fromkeys(pairs))


def _in_steps(view: View, steps: Sequence[Transform]) -> Algorithm:
    """Return the algorithm that runs these transforms in turn, each on whole axes."""

    def build() -> list[View]:
        result = view
        for step in steps[:-1]:
            result = transform_step(result, step, _order_for_sending(step, len(view.shape)))
        return [transform_step(result, steps[-1], keeps_rows=_can_keep_rows(view.shape, steps))]

    least_bytes = max(lane_bytes(step, view.dtype) for step in steps)
    most_devices = min(count_lanes(view.shape, step.axes) for step in steps)
    return Algorithm(build, least_bytes, most_devices)


def _order_for_sending(step: Transform, rank: int) -> tuple[int, ...]:
    """Return an order to store a result in, in which the pieces for the next step are contiguous and need no copy.

    The next step is most likely cut along an axis that this one has finished. The last axis stays last.
    """
    outer = min(step.axes)
    if outer == rank - 1:
        return tuple(range(rank))
    return outer, *(axis for axis in range(rank) if axis != outer)


def _can_keep_rows(shape: Shape, steps: Sequence[Transform]) -> bool:
    """Return whether the second of two steps has as many parts as the first, even if it never cuts the last axis.

    To the mapper all axes are alike, but the pieces of cut rows would have to be copied before they are sent.
    """
    if len(steps) != 2:
        return False
    first, second = steps
    last_axis = len(shape) - 1
    has_enough_parts = count_lanes(shape, [*second.axes, last_axis]) >= count_lanes(shape, first.axes)
    return last_axis in first.axes and has_enough_parts


def _with_long_axes_cut(view: View, pencils: Sequence[Transform]) -> Iterator[Algorithm]:
    """Yield algorithms that take one axis at a time. Each gives the axes with the largest tasks their next method."""

    def build(methods: Sequence[Method]) -> list[View]:
        result = view
        for method in methods:
            result = method.apply(result)
        return [result]

    choices = [methods_for(pencil, view.dtype) for pencil in pencils]
    while True:
        largest = max(methods[0].least_bytes for methods in choices)
        limiting = [methods for methods in choices if methods[0].least_bytes == largest]
        if any(len(methods) == 1 for methods in limiting):
            return
        for methods in limiting:
            del methods[0]
        chosen = [methods[0] for methods in choices]
        most_devices = min(
            count_lanes(view.shape, pencil.axes) * method.parts for pencil, method in zip(pencils, chosen, strict=True)
        )
        yield Algorithm(partial(build, chosen), max(method.least_bytes for method in chosen), most_devices)
