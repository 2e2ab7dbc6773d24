"""Factorises the sectors of a block-diagonal matrix, each by one call of LAPACK or cuSOLVER."""

from dataclasses import dataclass
from typing import NamedTuple

from daskmap.kernels.arrays import namespace_of, on_gpu
from daskmap.kernels.linalg.whole import Lapack
from daskmap.kernels.threads import keeps_busy, max_threads, own_threads, share_out
from daskmap.kernels.transpose import as_contiguous, copy
from daskmap.program.box import Box
from daskmap.program.op import Array

_LEAST_SHARED_WORK = 1 << 18
"""Less `Sector.work` does not repay starting threads."""


class Sector(NamedTuple):
    """The shape of one diagonal block, which may be empty, and how many left and right vectors it gives."""

    rows: int
    columns: int
    left: int
    right: int

    @property
    def rank(self) -> int:
        return min(self.rows, self.columns)

    @property
    def work(self) -> float:
        """What factorising it costs, but for a constant factor."""
        return self.rows * self.columns * self.rank + 1.0

    @property
    def stack_shape(self) -> tuple[int, int]:
        """Its results are one matrix: the left factor, a row of values, and the transpose of the right factor."""
        return self.rows + 1 + self.columns, max(self.left, self.right, self.rank)


class _Job(NamedTuple):
    sector: Sector
    matrix: Array
    stack: Array


@dataclass(frozen=True)
class FactorSectors:
    """Its index runs over the sectors' stacks, and its tile has their matrices end to end."""

    name: str
    """"qr", "svd" or "eigh". Sectors without vectors get only their values."""
    sectors: tuple[Sector, ...]
    lower: bool = True

    def __call__(self, box: Box, tile: Array) -> Array:
        matrices = as_contiguous(tile)
        stacks = namespace_of(tile).zeros(len(box[0]), tile.dtype)
        jobs = []
        start = read = 0
        for sector in self.sectors:
            height, width = sector.stack_shape
            if start in box[0]:
                matrix = matrices[read : read + sector.rows * sector.columns].reshape(sector.rows, sector.columns)
                stack = stacks[start - box[0].start :][: height * width].reshape(height, width)
                jobs.append(_Job(sector, matrix, stack))
                read += matrix.size
            start += height * width
        costs = [job.sector.work for job in jobs]
        threads = 1 if on_gpu(tile) or sum(costs) < _LEAST_SHARED_WORK else max_threads()
        if keeps_busy(threads, [costs]):
            with own_threads():
                share_out([self._fill] * threads, sorted(jobs, key=lambda job: -job.sector.work))
        else:
            for job in jobs:
                self._fill(job)
        return stacks

    def _fill(self, job: _Job) -> None:
        sector, matrix, stack = job
        left, values, right = self._factorise(sector, matrix)
        if sector.left:
            copy(left[:, : sector.left], stack[: sector.rows, : sector.left])
        if values is not None:
            copy(values, stack[sector.rows, : len(values)])
        if sector.right:
            copy(right[: sector.right].T, stack[sector.rows + 1 :, : sector.right])

    def _factorise(self, sector: Sector, matrix: Array) -> tuple[Array, ...]:
        if not sector.rank:
            xp = namespace_of(matrix)
            left = xp.eye(sector.rows, sector.left, dtype=matrix.dtype)
            return left, None, xp.eye(sector.right, sector.columns, dtype=matrix.dtype)
        is_full = max(sector.left, sector.right) > sector.rank
        if self.name == "qr":
            q, r = Lapack("qr", (("mode", "complete" if is_full else "reduced"),))(matrix)
            return q, None, r
        if self.name == "svd" and sector.left:
            return Lapack("svd", (("full_matrices", is_full),))(matrix)
        if self.name == "svd":
            return None, *Lapack("svd", (("compute_uv", False),))(matrix), None
        values, *vectors = Lapack("eigh" if sector.left else "eigvalsh", (("UPLO", "L" if self.lower else "U"),))(
            matrix
        )
        return vectors[0] if vectors else None, values, None
