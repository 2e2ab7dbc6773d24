"""`Symmetry`, by which users declare what a tensor's elements obey, and learn what has been inferred."""

import operator
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from daskmap.ops.symmetry.nodes import Symmetric
from daskmap.program.box import Shape
from daskmap.program.items import Ints
from daskmap.program.symmetry.groups import Group, Permutation, extend, generate, generators_of, is_contradictory
from daskmap.program.symmetry.laws import Law, Laws, close_laws
from daskmap.program.symmetry.structure import PositionLaw

_LARGEST_CHARGE = 2**31


class Symmetry:
    """The zeros and the copies among a tensor's elements. Declare it on inputs, and results infer their own.

    Two are equal if each follows from the other, modulus by modulus. So shifting all charges changes nothing.

    Parameters
    ----------
    charges : sequence of integer arrays, optional
        For each axis, the charge of each position, in any order. An array has a column for each factor of the group,
        or is a vector if there is one factor. An element can be nonzero only if its charges add up to `total`.
    signs : sequence of 1 and -1, optional
        What each axis's charges are multiplied by in that sum. By default all are 1.
    modulus : int or sequence of int, default 0
        The order of each cyclic factor, and 0 for U(1). One number holds for all factors.
    total : int or sequence of int, default 0
        What the charges add up to, modulo `modulus`.
    permutations : sequence of (axes, sign), optional
        Each says that `x.transpose(axes) == sign * x`. Those that follow from others may be left out.

    Notes
    -----
    Declared data may be off by up to half its digits, beside its largest element. It is never averaged: the stored
    elements are your own. A Tensor that already has the symmetry is returned as it is.

    `from_function` is asked for boxes that have one charge along each axis. If charges are so interleaved that this
    would take over 100,000 boxes of under 256 elements each, it is asked for the whole tensor instead.

    `max`, `min`, `any`, `all` and `norm` of a whole tensor read only what is stored, and `zeros_like` keeps the
    symmetry. Zeros that a law demands keep no sign.

    Examples
    --------
    >>> spin = [0, 1, 0, 1]
    >>> conserves_spin = dm.Symmetry([spin, spin], signs=[1, -1])
    >>> x = dm.asarray([[1.0, 0, 2, 0], [0, 3, 0, 4], [5, 0, 6, 0], [0, 7, 0, 8]], symmetry=conserves_spin)
    >>> (x @ x).symmetry == conserves_spin
    True
    >>> (x - x.T).symmetry.permutations
    (((1, 0), -1),)
    """

    def __init__(
        self,
        charges: Sequence[ArrayLike] | None = None,
        signs: Sequence[int] | None = None,
        modulus: int | Sequence[int] = 0,
        total: int | Sequence[int] = 0,
        permutations: Iterable[tuple[Sequence[int], int]] = (),
    ) -> None:
        self._charges = None if charges is None else _read_charges(charges)
        factors = self._charges[0].shape[1] if self._charges else 0
        if self._charges is None and (signs is not None or np.any(modulus) or np.any(total)):
            raise ValueError("Symmetry: signs, modulus and total apply to charges, and none were given")
        self._signs = _read_signs(signs, len(self._charges or ()))
        self._modulus = _read_per_factor(modulus, "modulus", factors)
        self._total = _read_per_factor(total, "total", factors)
        if min(self._modulus, default=0) < 0:
            raise ValueError(f"Symmetry: a modulus is 0 for U(1), or the order of a cyclic group, not {modulus}")
        self._permutations = tuple(map(_read_permutation, permutations))
        ranks = {len(each.axes) for each in self._permutations} | ({len(self._charges)} if self._charges else set())
        if len(ranks) > 1:
            raise ValueError(
                f"Symmetry: its charges and permutations are for different numbers of axes: {sorted(ranks)}"
            )
        self._rank = min(ranks, default=None)
        self._group = generate(self._rank or 0, self._permutations)
        if is_contradictory(self._group):
            raise ValueError("Symmetry: together the permutations say that x == -x, so one of their signs is wrong")
        if self._charges:
            self._check_permutes(tuple(map(len, self._charges)))

    @property
    def charges(self) -> tuple[Ints, ...] | None:
        """For each axis, an array with a row for each position and a column for each factor of the group."""
        return self._charges

    @property
    def signs(self) -> tuple[int, ...] | None:
        """What each axis's charges are multiplied by."""
        return self._signs or None

    @property
    def modulus(self) -> tuple[int, ...]:
        """The order of each factor of the group, and 0 for U(1)."""
        return self._modulus

    @property
    def total(self) -> tuple[int, ...]:
        """What the charges of each factor add up to."""
        return self._total

    @property
    def permutations(self) -> tuple[tuple[tuple[int, ...], int], ...]:
        """Pairs of axes and a sign, from which all its permutations follow."""
        return tuple((each.axes, each.sign) for each in self._permutations)

    def __repr__(self) -> str:
        parts = []
        if self._charges:
            sectors = " × ".join(str(len(np.unique(each, axis=0))) for each in self._charges)
            parts += [f"{sectors} sectors", f"modulus={self._modulus}", f"total={self._total}"]
        if self._permutations:
            parts.append(f"permutations={self.permutations}")
        return f"<daskmap.Symmetry {', '.join(parts) or 'that says nothing'}>"

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Symmetry) and (self._group[1:], self._closed_laws()) == (
            other._group[1:],
            other._closed_laws(),
        )

    def __hash__(self) -> int:
        return hash(self._group[1:])

    def _closed_laws(self) -> Laws:
        laws = (Law(law.modulus, tuple(tuple(own.tolist()) for own in law.charges), law.total) for law in self._laws())
        return close_laws(laws, self._group)

    def _laws(self) -> list[PositionLaw]:
        signed = [sign * each for sign, each in zip(self._signs, self._charges or (), strict=True)]
        factors = enumerate(zip(self._modulus, self._total, strict=True))
        return [
            PositionLaw(modulus, tuple(each[:, factor] for each in signed), total)
            for factor, (modulus, total) in factors
        ]

    def _for_shape(self, shape: Shape) -> tuple[list[PositionLaw], Group]:
        """Return its laws and its group, after checking that a tensor of this shape can have them."""
        if self._rank not in (None, len(shape)):
            raise ValueError(f"the symmetry is for {self._rank} axes, and the tensor has shape {shape}")
        for axis, charges in enumerate(self._charges or ()):
            if len(charges) != shape[axis]:
                raise ValueError(
                    f"the symmetry has {len(charges)} charges for axis {axis}, and the tensor has shape {shape}"
                )
        self._check_permutes(shape)
        return self._laws(), generate(len(shape), self._permutations)

    def _check_permutes(self, shape: Shape) -> None:
        for each in self._permutations:
            if each.apply(shape) != shape:
                raise ValueError(f"the permutation {each.axes} exchanges axes of different extents, in shape {shape}")


def symmetry_of(tensor: Symmetric) -> Symmetry | None:
    """Return what has been inferred for a tensor, or None if that is nothing."""
    structure = tensor.node.structure
    places = [tensor.axes.index(axis) for axis in range(structure.rank)]
    permutations = generators_of(extend(structure.group, places, len(tensor.axes)))
    laws = structure.position_laws
    if not laws:
        return Symmetry(permutations=permutations) if permutations else None
    charges = [
        np.zeros((1, len(laws)), np.int64) if axis is None else np.column_stack([law.charges[axis] for law in laws])
        for axis in tensor.axes
    ]
    return Symmetry(charges, None, [law.modulus for law in laws], [law.total for law in laws], permutations)


def _read_charges(charges: Sequence[ArrayLike]) -> tuple[Ints, ...]:
    tables = []
    for axis, given in enumerate(charges):
        array = np.asarray(given)
        if array.ndim not in (1, 2):
            raise ValueError(
                f"Symmetry: charges needs an array for each axis, with a row for each position. That of axis {axis} "
                f"has shape {array.shape}. Give zeros for an axis without charges."
            )
        is_whole = array.dtype.kind in "biu" or (array.dtype.kind == "f" and (array == array.round()).all())
        if not is_whole or (abs(array.astype(float)) > _LARGEST_CHARGE).any():
            raise ValueError(
                f"Symmetry: the charges of axis {axis} must be integers of at most {_LARGEST_CHARGE:,}. Double any "
                "that are halves, such as spins."
            )
        table = (array[:, None] if array.ndim == 1 else array).astype(np.int64)
        table.flags.writeable = False
        tables.append(table)
    widths = [table.shape[1] for table in tables]
    if len(set(widths)) > 1:
        raise ValueError(f"Symmetry: each axis needs a column of charges for each factor, and they have {widths}")
    return tuple(tables)


def _read_signs(signs: Sequence[int] | None, rank: int) -> tuple[int, ...]:
    if signs is None:
        return (1,) * rank
    if np.shape(signs) != (rank,) or not np.isin(signs, (1, -1)).all():
        raise ValueError(f"Symmetry: signs must have 1 or -1 for each of the {rank} axes, not {signs!r}")
    return tuple(map(int, signs))


def _read_per_factor(given: Any, name: str, factors: int) -> tuple[int, ...]:
    array = np.asarray(given)
    if array.shape not in ((), (factors,)) or (array.size and array.dtype.kind not in "iu"):
        raise ValueError(f"Symmetry: {name} must be an integer, or one for each of {factors} factors, not {given!r}")
    if (abs(array.astype(float)) > _LARGEST_CHARGE).any():
        raise ValueError(f"Symmetry: {name} must be at most {_LARGEST_CHARGE:,}, not {given!r}")
    return tuple(np.broadcast_to(array, factors).tolist())


def _read_permutation(given: Any) -> Permutation:
    try:
        axes, sign = given
        order = tuple(map(operator.index, axes))
    except (TypeError, ValueError):
        raise ValueError(
            f"Symmetry: permutations is a list of (axes, sign), as in [((1, 0), -1)], and has {given!r}"
        ) from None
    order = tuple(axis + len(order) if axis < 0 else axis for axis in order)
    if sorted(order) != list(range(len(order))):
        raise ValueError(f"Symmetry: the permutation {tuple(axes)} must name each axis once")
    if np.ndim(sign) or sign not in (1, -1):
        raise ValueError(f"Symmetry: the sign of the permutation {order} must be 1 or -1, not {sign!r}")
    return Permutation(order, int(sign))
