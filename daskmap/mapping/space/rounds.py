"""Candidates in which each device works through its box in rounds: to save memory, or between exchanges of halos."""

import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from itertools import islice

import numpy as np

from daskmap.errors import LIMITS
from daskmap.mapping.space.grids import Floats, Grids
from daskmap.program.items import Ints
from daskmap.program.op import Role
from daskmap.program.program import Program, Step
from daskmap.program.values import Origin

_MOST_DOUBLINGS = 10
"""A step whose tensors are all held takes at most 2**10 rounds."""
_BIASES = (1, 4, 32)
"""Rounds of a summed index read nothing twice, so a step that streams also tries ladders that favour them."""


def streams(program: Program, step: Step) -> bool:
    return any(program.tensors[tensor].origin is Origin.STORED for tensor in step.tensors)


def loopable(program: Program, step: Step) -> list[int]:
    """The indices that may be cut into rounds."""
    op, fixed = step.op, set[int]()
    if op.time is not None and not streams(program, step):
        return [op.time]
    for tensor, access in zip(step.inputs, op.reads, strict=True):
        if not access.is_additive and program.tensors[tensor].origin is not Origin.STORED:
            fixed.update(access.indices)
    roles = (Role.PARALLEL, Role.REDUCED) if op.writes else ()
    return [n for n, index in enumerate(op.indices) if index.role in roles and n not in fixed]


def with_depths(grids: Grids) -> Grids:
    """Each grid of several devices with 1, 2, 3, 4, 6, 8, 12, ... steps of time to a round, evened out."""
    steps = grids.op.extents[-1]
    counts = {-(-steps // (factor << power)) for factor in (1, 3) for power in range(steps.bit_length())} - {1}

    def repeated(count: int) -> Grids:
        some = grids.take((grids.device_count > 1) & (grids.device_count * count <= LIMITS["kernels in one run"]))
        return replace(some, rounds=np.vstack([some.rounds[:-1], np.full(len(some), count)]))

    return grids.joined(*map(repeated, sorted(counts)))


def with_rounds(grids: Grids, program: Program, step: Step) -> Grids:
    """Each grid, and two ladders above it: each rung doubles the rounds of the index that frees most memory.

    One ladder takes any index. The other takes only summed ones, which gathers nothing twice: SUMMA's panels.
    """

    def rungs(indices: list[int]) -> Iterator[Grids]:
        ladder = _Ladder(program, step, indices)
        return islice(ladder.climb(grids, 1, lambda rounds: 2 * rounds, ladder.frees_much), _MOST_DOUBLINGS)

    free = loopable(program, step)
    summed = [index for index in free if step.op.indices[index].role is Role.REDUCED]
    # Until it cuts another index, the first ladder repeats the second.
    mixed = (rung.take((np.delete(rung.rounds, summed, axis=0) > 1).any(axis=0)) for rung in rungs(free))
    return grids.joined(*rungs(summed), *mixed)


def with_streaming_rounds(grids: Grids, program: Program, step: Step, room: float) -> Grids:
    """Each grid, and the rungs of several finer ladders whose tiles fill from a tenth of the `room` to all of it."""
    ladder, found = _Ladder(program, step, loopable(program, step)), []
    room = max(room, 1)
    sums = any(index.role is Role.REDUCED for index in step.op.indices)
    for bias in _BIASES if sums else (1,):
        last = grids
        for last in ladder.climb(grids, bias, lambda r: r + 1 + r // 8, lambda top, _: 10 * ladder.bytes(top) > room):
            found.append(last.take(ladder.bytes(last) <= room))
        found.append(last)  # If nothing fits, these say how much would.
    every = grids.joined(*found)
    factors = np.vstack([every.nodes, every.devices, every.rounds, every.even])
    return every.take(np.sort(np.unique(factors, axis=1, return_index=True)[1]))


class _Ladder:
    def __init__(self, program: Program, step: Step, free: list[int]) -> None:
        op = step.op
        self._accesses = op.accesses
        self._tiles = [access.indices for access in self._accesses]
        self._itemsizes = [program.tensors[tensor].dtype.itemsize for tensor in step.tensors]
        self._free = free
        self._total = sum(
            math.prod(op.extents[i] for i in tile) * size
            for tile, size in zip(self._tiles, self._itemsizes, strict=True)
        )

    def _sizes(self, grids: Grids) -> list[Floats]:
        return [grids.read_size(access) * size for access, size in zip(self._accesses, self._itemsizes, strict=True)]

    def bytes(self, grids: Grids) -> Floats:
        """Of one round's tiles."""
        return np.sum(self._sizes(grids), axis=0)

    def frees_much(self, grids: Grids, freed: Floats) -> np.ndarray:
        """False once a round's tiles are small beside the shares of the tensors themselves."""
        return freed * 16 > self._total / grids.device_count

    def climb(
        self, top: Grids, bias: int, grown: Callable[[Ints], Ints], goes_on: Callable[[Grids, Floats], np.ndarray]
    ) -> Iterator[Grids]:
        while self._free:
            sizes, more = self._sizes(top), np.minimum(grown(top.rounds), top.units // top.parts)
            freed = np.zeros(top.rounds.shape)
            for index in self._free:
                shared = sum(size for size, tile in zip(sizes, self._tiles, strict=True) if index in tile)
                weight = bias if top.op.indices[index].role is Role.REDUCED else 1
                freed[index] = (more[index] > top.rounds[index]) * shared * weight
            if not len(rows := np.flatnonzero(freed.any(axis=0) & goes_on(top, freed.max(axis=0)))):
                return
            chosen = np.arange(len(freed))[:, None] == freed.argmax(axis=0)
            yield (top := replace(top, rounds=np.where(chosen, more, top.rounds)).take(rows))
