"""Searches and joins on tables of integers."""

from collections.abc import Sequence

import numpy as np

from daskmap.program.box import row_major_strides
from daskmap.program.items import Ints, running_total


def encode(tuples: Ints, counts: Sequence[int]) -> Ints:
    """Return one number for each row, whose entries are below these counts. The numbers sort as the rows do."""
    return tuples @ np.array(row_major_strides(tuple(counts)), np.int64)


def look_up(keys: Ints, wanted: Ints) -> Ints:
    """Return where each wanted number is among the ascending keys, or -1."""
    if not len(keys):
        return np.full(len(wanted), -1)
    places = np.minimum(np.searchsorted(keys, wanted), len(keys) - 1)
    return np.where(keys[places] == wanted, places, -1)


def number_rows(table: Ints) -> Ints:
    """Return a number for each row. Equal rows share one, and the numbers count up in order of first appearance."""
    numbers = np.zeros(len(table), np.int64)
    for column in table.T:
        values, ranks = np.unique(column, return_inverse=True)
        _, numbers = np.unique(numbers * len(values) + ranks, return_inverse=True)
    _, firsts = np.unique(numbers, return_index=True)
    return np.argsort(np.argsort(firsts))[numbers]


def expand(counts: Ints) -> tuple[Ints, Ints]:
    """Return the pairs (n, 0), (n, 1), ... for each n, with as many as its count, as two arrays."""
    owners = np.repeat(np.arange(len(counts)), counts)
    return owners, np.arange(len(owners)) - running_total(counts)[owners]


def group_by(keys: Ints) -> dict[int, Ints]:
    """Return, for each distinct key in ascending order, the ascending positions that have it."""
    order = np.argsort(keys, kind="stable")
    distinct, firsts = np.unique(keys[order], return_index=True)
    return dict(zip(distinct.tolist(), np.split(order, firsts[1:]), strict=False))


def first_rows(keys: Ints) -> tuple[Ints, Ints]:
    """Return the first position of each distinct key in ascending order, and for each key its number among those."""
    _, firsts, numbers = np.unique(keys, return_index=True, return_inverse=True)
    return firsts, numbers


def run_starts(*columns: Ints) -> Ints:
    """Return the rows at which any of the columns changes, with the first row and one past the last."""
    is_start = np.zeros(len(columns[0]) + 1, bool)
    is_start[[0, -1]] = True
    for column in columns:
        is_start[1:-1] |= column[1:] != column[:-1]
    return np.flatnonzero(is_start)


def row_major_steps(extents: Ints) -> Ints:
    """Return the strides of a row-major array for each row of extents."""
    return np.cumprod(extents[:, ::-1], axis=1)[:, ::-1] // extents
