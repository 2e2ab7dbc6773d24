"""Reshapes of symmetric tensors. They keep each law whose charges add up along the new axes, and no permutation."""

import itertools
import math
from collections.abc import Sequence
from functools import reduce
from typing import Any

import numpy as np

from daskmap.ops import movement
from daskmap.ops.symmetry.linear import store_as
from daskmap.ops.symmetry.nodes import Node, Symmetric, number_long_axes
from daskmap.ops.symmetry.regathering import regather
from daskmap.program.box import Shape
from daskmap.program.items import Ints
from daskmap.program.symmetry.banding import Banding
from daskmap.program.symmetry.groups import trivial_group
from daskmap.program.symmetry.selection import Selection
from daskmap.program.symmetry.structure import BlockStructure, PositionLaw
from daskmap.program.values import Value, View

_LONGEST_FUSED_AXIS = 1 << 22
"""A banding lists every position, so a longer axis is dense."""


def reshape(tensor: Symmetric, wanted: Any) -> Symmetric | None:
    """Return the tensor in the wanted shape, or None if that keeps no symmetry."""
    shape = movement.resolve_shape(tensor.shape, wanted)
    extents = tuple(extent for extent in shape if extent != 1)
    squeezed = Symmetric(tensor.node, tuple(axis for axis in tensor.axes if axis is not None))
    if squeezed.shape == extents:
        return squeezed.select(number_long_axes(shape))
    old_runs, new_runs = zip(*movement.match_extents(squeezed.shape, extents), strict=True)
    if max(map(math.prod, old_runs)) > _LONGEST_FUSED_AXIS:
        return None

    old, stored = _in_order(squeezed)
    source = _fuse(old, old_runs)
    laws = [split for law in source.position_laws if (split := _split_law(law, new_runs))]
    if not laws:
        return None
    ends = itertools.accumulate(map(len, new_runs))
    given = {
        end - 1: banding for end, run, banding in zip(ends, new_runs, source.bandings, strict=True) if len(run) == 1
    }
    new = BlockStructure.of_positions(extents, laws, trivial_group(len(extents)), given)
    target = _fuse(new, new_runs)
    stored = _with_shape(stored, source.stored_shape)
    if not source.stores_like(target):
        stored = regather("regroup", Selection.of(source, target), stored)
    return Symmetric(Node(new, tensor.dtype, _with_shape(stored, new.stored_shape)), number_long_axes(shape))


def _with_shape(value: Value, shape: Shape) -> Value:
    return movement.materialise(movement.reshape(View.of(value), shape)).value


def _in_order(tensor: Symmetric) -> tuple[BlockStructure, Value]:
    """Return the structure of a view, without its permutations, and what that stores."""
    own = tensor.node.structure
    order = [axis for axis in tensor.axes if axis is not None]
    laws = [law._replace(charges=tuple(law.charges[axis] for axis in order)) for law in own.laws]
    structure = BlockStructure.of([own.bandings[axis] for axis in order], laws, trivial_group(own.rank))
    return structure, store_as(tensor.operand(range(own.rank)), structure, "reshape")


def _fuse(structure: BlockStructure, runs: Sequence[Shape]) -> BlockStructure:
    """Return the structure with each run of axes as one axis. It stores the same elements in the same order."""
    bounds = list(itertools.pairwise(itertools.accumulate(map(len, runs), initial=0)))
    bandings = [reduce(Banding.fuse, structure.bandings[start:stop]) for start, stop in bounds]

    def fused(charges: Sequence[Shape]) -> Shape:
        return tuple(map(sum, itertools.product(*charges)))

    laws = [
        law._replace(charges=tuple(fused(law.charges[start:stop]) for start, stop in bounds)) for law in structure.laws
    ]
    return BlockStructure.of(bandings, laws, trivial_group(len(runs)))


def _split_law(law: PositionLaw, runs: Sequence[Shape]) -> PositionLaw | None:
    """Return the law once each axis is split into a run of axes, or None if its charges are no sums along those."""
    split: list[Ints] = []
    total = law.total
    for charges, run in zip(law.charges, runs, strict=True):
        total -= int(charges[0])
        table = (charges - charges[0]).reshape(run)
        edges = [np.moveaxis(table, axis, -1).reshape(-1, extent)[0] for axis, extent in enumerate(run)]
        rest = table - reduce(np.add.outer, edges)
        if (rest % law.modulus if law.modulus else rest).any():
            return None
        split += edges
    return PositionLaw(law.modulus, tuple(split), total)
