"""Builds the Ops of a sum of terms on stored tensors."""

import math
from collections.abc import Hashable, Iterator, Sequence
from functools import partial, reduce
from typing import NamedTuple

import numpy as np

from daskmap.formatting import format_count, format_shape
from daskmap.kernels.symmetry.copies import copying_dtype
from daskmap.kernels.symmetry.products import HUGE_ELEMENTS
from daskmap.kernels.symmetry.sums import SumTerms, WiredTerm
from daskmap.ops.contraction import counted_flops_of, flops_of
from daskmap.ops.elementwise import astype, elementwise
from daskmap.program.access import Access
from daskmap.program.expr import part_dtype
from daskmap.program.op import Combine, DType, Index, Op, Role, Write, index_names
from daskmap.program.spans import Affine, Span
from daskmap.program.symmetry.groups import Permutation
from daskmap.program.symmetry.reach import Reach
from daskmap.program.symmetry.structure import BlockStructure
from daskmap.program.symmetry.terms import Term
from daskmap.program.values import Value, View, result

CALLS_PER_TABLE = 10
"""Making a table of copies for a new box costs as much as so many calls of a plain kernel."""
_TABLES_PER_PRODUCT = 5
BYTES_PER_COPY = 3
"""Copying a byte between blocks costs as much as streaming so many."""
_MOST_READS = 16
_LEAST_REACHED_ELEMENTS = 1 << 20
_SAMPLED_PARTS = 8
_MOST_REACHED_FRACTION = 0.5
_LEAST_LOSS = 1.5
"""A result has lost symmetry if it is so many times as dense as an operand."""


class StoredTerm(NamedTuple):
    """A term, with its coefficient and the stored tensor of each factor."""

    coefficient: float
    term: Term
    values: tuple[Value, ...]
    label: str


def sum_terms(terms: Sequence[StoredTerm], dtype: DType, cause: str) -> Value:
    """Return the stored tensor of a sum. Terms that lie as the result does are added element by element."""
    aligned = []
    others = []
    for each in terms:
        if sign := _aligned_sign(each.term):
            aligned.append(_scaled(each.values[0], sign * each.coefficient, dtype))
        else:
            others.append(each)
    parts = [_sum_op(group, dtype, cause) for group in _group_into_ops(others)]
    return reduce(partial(elementwise, "add"), parts + aligned).value


def _aligned_sign(term: Term) -> int:
    """Return the sign by which the stored tensor of a term's one factor gives the result's, or 0 if it does not."""
    factor, *others = term.factors
    if others or not factor.structure.stores_like(term.result):
        return 0
    return next((sign for sign in (1, -1) if Permutation(factor.indices, sign) in factor.structure.group), 0)


def _scaled(value: Value, coefficient: float, dtype: DType) -> View:
    converted = astype(View.of(value), dtype)
    if coefficient == 1:
        return converted
    return elementwise("multiply", converted, dtype.type(np.array(coefficient).astype(dtype)))


def _sums_over_phases(term: Term) -> bool:
    return any(term.bandings[index].phases > 1 for index in term.summed)


def _group_into_ops(terms: Sequence[StoredTerm]) -> Iterator[list[StoredTerm]]:
    """Yield the terms of each Op. One that sums over phases has an Op of its own, so that those can be cut."""
    group: list[StoredTerm] = []
    for each in terms:
        if _sums_over_phases(each.term):
            yield [each]
            continue
        if group and len(_Wiring([*group, each]).reads) > _MOST_READS:
            yield group
            group = []
        group.append(each)
    if group:
        yield group


class _Wiring:
    """The indices and the reads of the Op of some terms."""

    def __init__(self, terms: Sequence[StoredTerm]) -> None:
        self._stored_terms = terms
        self._result = terms[0].term.result
        self._indices: dict[Hashable, tuple[int, Role]] = {
            axis: (self._result.bandings[axis].phases, Role.PARALLEL) for axis in self._result.phased_axes
        }
        self._flat = self._index("blocks", self._result.stored_shape[-1], Role.PARALLEL)
        self.reads: dict[tuple[Value, Access], int] = {}
        self.terms = tuple(map(self._wire, terms))

    @property
    def indices(self) -> tuple[Index, ...]:
        names = index_names(len(self._indices))
        return tuple(Index(name, *each) for name, each in zip(names, self._indices.values(), strict=True))

    def _index(self, key: Hashable, extent: int, role: Role) -> int:
        self._indices.setdefault(key, (extent, role))
        return list(self._indices).index(key)

    def _wire(self, stored: StoredTerm) -> WiredTerm:
        term = stored.term
        indices = tuple(
            self._index(index, banding.phases, Role.REDUCED) if banding.phases > 1 else None
            for index, banding in enumerate(term.bandings)
        )
        reads = []
        windows = []
        for factor, value in zip(term.factors, stored.values, strict=True):
            windows.append(self._window(value))
            accesses = (Access((*(Affine(indices[index]) for index in read), windows[-1])) for read in factor.reads)
            reads.append(tuple(self.reads.setdefault((value, access), len(self.reads)) for access in accesses))
        return WiredTerm(term, indices, tuple(reads), tuple(windows))

    def _window(self, value: Value) -> Span:
        """Return how a factor's last axis is read: whole, unless it is large and each box needs only a part of it."""
        uses = [
            (each.term, own)
            for each in self._stored_terms
            for own, stored in zip(each.term.factors, each.values, strict=True)
            if stored is value
        ]
        # A tensor with phases is cut between those.
        if len(value.shape) == 1 and value.shape[0] >= _LEAST_REACHED_ELEMENTS and self._result.stored_size:
            reach = Reach.of(self._flat, uses)
            if reach.mean_fraction(_SAMPLED_PARTS) <= _MOST_REACHED_FRACTION:
                return reach
        return Affine(self._index(("whole", value.shape[-1]), value.shape[-1], Role.WHOLE))


def _workspace(value: Value, working: DType, is_packed: bool) -> int:
    """Return the bytes that are needed for each element of a tile: a copy of it, or the panels of a large one."""
    is_used_in_place = len(value.shape) == 1 and value.dtype == working
    if is_used_in_place and not is_packed:
        return 0
    return 1 if is_used_in_place and value.shape[0] >= HUGE_ELEMENTS else working.itemsize


def _sum_op(terms: Sequence[StoredTerm], dtype: DType, cause: str) -> View:
    wiring = _Wiring(terms)
    structure = terms[0].term.result
    working = copying_dtype(dtype)
    indices = wiring.indices
    points = max(math.prod(index.extent for index in indices), 1)
    products = [each for each in terms if len(each.term.factors) == 2]
    multiply_adds = sum(each.term.multiply_adds for each in products)
    additions = structure.stored_size * len(terms)
    copied = additions + sum(factor.structure.allowed_size for each in products for factor in each.term.factors)
    flops = max(multiply_adds * flops_of(working) + additions, 1)
    factors = [factor.structure for each in terms for factor in each.term.factors]
    label = terms[0].label if len(terms) == 1 else f"sum of {format_count(len(terms), 'term')}"
    packed = {value for each in products for value in each.values}
    op = Op(
        label=f"blocks {label or 'permuted'}",
        indices=indices,
        reads=tuple(access for _, access in wiring.reads),
        writes=(Write(tuple(range(len(structure.stored_shape))), dtype),),
        kernel=SumTerms(structure, wiring.terms, working),
        combine=Combine("add", (working,)),
        flops=flops / points,
        counted_flops=(multiply_adds * counted_flops_of(working) + additions) / points,
        bytes_per_flop=BYTES_PER_COPY * working.itemsize * copied / flops,
        workspace=(
            *(_workspace(value, working, value in packed) for value, _ in wiring.reads),
            1 if structure.stored_size >= HUGE_ELEMENTS else working.itemsize,
        ),
        scalars=tuple(_coefficient(each.coefficient, working) for each in terms),
        calls=CALLS_PER_TABLE * (len(terms) + (_TABLES_PER_PRODUCT - 1) * len(products)),
        loss=describe_loss(cause, structure, factors),
    )
    return result(op, *(value for value, _ in wiring.reads))


def _coefficient(number: float, dtype: DType) -> np.generic:
    return np.result_type(part_dtype(dtype), float).type(number) if dtype.kind in "fc" else np.int64(number)


def describe_loss(cause: str, structure: BlockStructure, operands: Sequence[BlockStructure]) -> str:
    """Return a sentence that says how much symmetry an operation loses, or an empty string if it loses little."""
    density = min(each.density for each in operands)
    if structure.density <= _LEAST_LOSS * density:
        return ""
    kept = f"stores {min(structure.density, 1):.0%} of its {format_shape(structure.extents)} elements"
    return f"Symmetry is lost at {cause}: the result {kept}, and an operand only {100 * density:.2g}% of its own."
