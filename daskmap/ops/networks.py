"""matmul and tensordot, as contractions over named indices."""

import operator
from collections.abc import Iterable
from string import ascii_lowercase
from typing import Any

from numpy.lib.array_utils import normalize_axis_tuple

from daskmap.ops.subscripts import Network, Subscripts, resolve
from daskmap.program.box import Shape
from daskmap.program.op import index_names


def _mismatch(caller: str, a: Shape, a_axis: int, b: Shape, b_axis: int) -> ValueError:
    return ValueError(
        f"{caller}: axis {a_axis} of operand 0, shape {a}, has size {a[a_axis]}, but it is summed "
        f"against axis {b_axis} of operand 1, shape {b}, which has size {b[b_axis]}"
    )


def matmul_network(a: Shape, b: Shape) -> Network:
    """Return the contraction that `numpy.matmul` computes for operands of these shapes."""
    for position, shape in enumerate((a, b)):
        if not shape:
            raise ValueError(f"matmul: operand {position} is a scalar; use * instead")
    a_rows = ("i",) if len(a) > 1 else ()
    b_columns = ("j",) if len(b) > 1 else ()
    a_axis = len(a) - 1
    b_axis = len(b) - 1 - len(b_columns)
    if a[a_axis] != b[b_axis]:
        raise _mismatch("matmul", a, a_axis, b, b_axis)
    terms: list[Subscripts] = [(..., *a_rows, "k"), (..., "k", *b_columns)]
    return resolve(terms, (..., *a_rows, *b_columns), [a, b], "matmul")


def tensordot_network(a: Shape, b: Shape, axes: Any) -> Network:
    """Return the contraction that `numpy.tensordot` computes for operands of these shapes."""
    ranks = len(a), len(b)
    if not isinstance(axes, Iterable):
        count = operator.index(axes)
        if not 0 <= count <= min(ranks):
            raise ValueError(f"tensordot: cannot sum over {count} axes of shapes {a} and {b}")
        axes = range(-count, 0), range(count)
    a_axes, b_axes = (
        normalize_axis_tuple(given, rank, f"axes of operand {position}")
        for position, (given, rank) in enumerate(zip(axes, ranks, strict=True))
    )
    if len(a_axes) != len(b_axes):
        raise ValueError(f"tensordot: {len(a_axes)} axes of operand 0 against {len(b_axes)} of operand 1")
    names = list(index_names(sum(ranks), ascii_lowercase))
    a_names = names[: len(a)]
    b_names = names[len(a) :]
    for a_axis, b_axis in zip(a_axes, b_axes, strict=True):
        if a[a_axis] != b[b_axis]:
            raise _mismatch("tensordot", a, a_axis, b, b_axis)
        b_names[b_axis] = a_names[a_axis]
    output = tuple(name for name in a_names + b_names if (name in a_names) != (name in b_names))
    return resolve([tuple(a_names), tuple(b_names)], output, [a, b], "tensordot")
