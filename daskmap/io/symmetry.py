"""Symmetric tensors from a user's function, and the form in which a checkpoint describes one."""

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import msgspec
import numpy as np

from daskmap.errors import FormatError
from daskmap.io.functions import FunctionSource
from daskmap.kernels.apply import name_of
from daskmap.kernels.symmetry.tiles import blocks_touched
from daskmap.kernels.transfer import to_device
from daskmap.program.access import Axes
from daskmap.program.box import Shape, Slices, whole
from daskmap.program.items import Ints, running_total
from daskmap.program.op import Array
from daskmap.program.symmetry.banding import PADDING, Banding
from daskmap.program.symmetry.groups import Permutation, generate
from daskmap.program.symmetry.laws import Law
from daskmap.program.symmetry.structure import BlockStructure
from daskmap.program.symmetry.tables import run_starts

_FEW_BOXES = 100_000
_ELEMENTS_PER_BOX = 256
"""Asking for more than a few boxes must give so many elements for each, on average."""


class Form(NamedTuple):
    """All that is known of a symmetric tensor but its elements: its structure, and how its axes are viewed."""

    structure: BlockStructure
    axes: Axes


@dataclass(frozen=True)
class StoredBlocks:
    """Makes boxes of a stored tensor. It asks a dense source only for elements of the blocks that a box touches."""

    dense: FunctionSource
    structure: BlockStructure

    @property
    def __name__(self) -> str:
        return name_of(self.dense.function)

    @property
    def is_worthwhile(self) -> bool:
        """Whether the positions of each band lie in few enough runs. They do if charges are sorted."""
        stored = self.structure.blocks.stored
        boxes = np.ones(len(stored))
        for axis, banding in enumerate(self.structure.bandings):
            runs = [len(list(_runs(banding, band, slice(None))[1])) for band in range(len(banding))]
            boxes *= np.take(runs, stored[:, axis])
        return boxes.sum() <= max(_FEW_BOXES, len(stored), self.structure.stored_size / _ELEMENTS_PER_BOX)

    def __call__(self, slices: Slices) -> Array:
        structure = self.structure
        *leading, flat = (range(each.start, each.stop) for each in slices)
        blocks = blocks_touched(structure, flat)
        first = structure.blocks.offsets[blocks.start]
        offsets = structure.blocks.offsets - first
        tile = np.zeros((*map(len, leading), offsets[blocks.stop]), self.dense.dtype)
        phases = dict(zip(structure.phased_axes, slices, strict=False))
        for block in blocks:
            bands = enumerate(structure.blocks.stored[block].tolist())
            shapes, runs = zip(
                *(_runs(structure.bandings[axis], band, phases.get(axis, slice(None))) for axis, band in bands),
                strict=True,
            )
            elements = np.zeros(list(map(math.prod, shapes)), tile.dtype)
            for chosen in itertools.product(*runs):
                places, positions = zip(*chosen, strict=True)
                elements[places] = self._read(positions)
            phases_first = [*range(0, 2 * structure.rank, 2), *range(1, 2 * structure.rank, 2)]
            by_phase = elements.reshape(sum(shapes, ())).transpose(phases_first)
            tile[..., offsets[block] : offsets[block + 1]] = by_phase.reshape(*tile.shape[:-1], -1)
        return tile[..., flat.start - first : flat.stop - first]

    def _read(self, positions: tuple[range, ...]) -> Array:
        """Return a box of the dense source, without its axes of extent 1."""
        remaining = iter(positions)
        box = tuple(axis if len(axis) == 1 else next(remaining) for axis in whole(self.dense.shape))
        return to_device(self.dense.read(box), gpu=False).reshape(list(map(len, positions)))


def _runs(banding: Banding, band: int, phases: slice) -> tuple[Shape, Iterator[tuple[slice, range]]]:
    """Return the shape of a band in these phases, and the places and the positions of each of its runs."""
    start, stop = running_total(banding.lengths)[band : band + 2]
    positions: Ints = banding.positions[phases, start:stop]
    flat = positions.ravel()
    bounds = itertools.pairwise(run_starts(flat - np.arange(len(flat)), flat == PADDING).tolist())
    runs = ((slice(a, b), range(int(flat[a]), int(flat[a]) + b - a)) for a, b in bounds if flat[a] != PADDING)
    return positions.shape, runs


class _SavedBanding(msgspec.Struct):
    lengths: list[int]
    positions: list[list[int]]


class _SavedForm(msgspec.Struct):
    """The fields are those of `Form`. `structure.py` says where each element lies, and that must not change."""

    bandings: list[_SavedBanding]
    laws: list[Law]
    group: list[Permutation]
    axes: tuple[int | None, ...]


def describe_form(form: Form) -> Any:
    """Return a form as plain data, for JSON."""
    structure = form.structure
    bandings = [_SavedBanding(each.lengths.tolist(), each.positions.tolist()) for each in structure.bandings]
    return msgspec.to_builtins(_SavedForm(bandings, list(structure.laws), list(structure.group), form.axes))


def read_form(description: Any, stored_shape: Shape, place: str) -> Form:
    """Return the form of an array of this shape. Raises `FormatError`, which names `place`, unless the two agree."""
    try:
        saved = msgspec.convert(description, _SavedForm)
        bandings = [Banding(np.array(each.lengths), np.array(each.positions)) for each in saved.bandings]
        _check_saved(saved, bandings)
        structure = BlockStructure.of(bandings, saved.laws, generate(len(bandings), saved.group))
        if structure.stored_shape != stored_shape:
            raise ValueError(f"they make an array of shape {structure.stored_shape}, and it has {stored_shape}")
    except (ValueError, OverflowError, msgspec.ValidationError) as error:
        raise FormatError(f"{place} has a damaged description of its blocks: {error}") from None
    return Form(structure, saved.axes)


def _check_saved(saved: _SavedForm, bandings: list[Banding]) -> None:
    axes = list(range(len(bandings)))
    for banding in bandings:
        listed = np.sort(banding.positions[banding.positions != PADDING])
        are_filled = banding.positions.ndim == 2 and banding.lengths.sum() == banding.positions.shape[1]
        if not are_filled or banding.lengths.min() < 1 or not np.array_equal(listed, np.arange(banding.extent)):
            raise ValueError("the bands of an axis do not list each position once")
    if any(law.modulus < 0 or list(map(len, law.charges)) != list(map(len, bandings)) for law in saved.laws):
        raise ValueError("a law does not have a charge for each band")
    orders = [[axis for axis in saved.axes if axis is not None], *(each.axes for each in saved.group)]
    if any(sorted(order) != axes for order in orders) or any(abs(each.sign) != 1 for each in saved.group):
        raise ValueError("a permutation does not have each axis once, and a sign")
