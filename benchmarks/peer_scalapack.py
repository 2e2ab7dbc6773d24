"""One MPI rank of ScaLAPACK's side of `versus_scalapack.py`, which starts it. It calls `pdgemm` through ctypes."""

import argparse
import ctypes
import itertools
import time
from ctypes import byref, c_double, c_int

import numpy as np
from peer_products import CASES, matrix, probe, write_report

GRIDS = [(1, 2), (2, 1)]


class Grid:
    """A BLACS grid of processes, with square matrices that are dealt out to it in square blocks."""

    def __init__(self, library, shape, size, block):
        self.library = library
        self.size = size
        self.context = c_int()
        library.Cblacs_get(-1, 0, byref(self.context))
        library.Cblacs_gridinit(byref(self.context), b"Row", *shape)
        row, column = c_int(), c_int()
        library.Cblacs_gridinfo(self.context, byref(c_int()), byref(c_int()), byref(row), byref(column))
        blocks = np.arange(size) // block
        self.rows = np.flatnonzero(blocks % shape[0] == row.value)
        self.columns = np.flatnonzero(blocks % shape[1] == column.value)
        dense = 1
        leading = max(len(self.rows), 1)
        self.descriptor = (c_int * 9)(dense, self.context.value, size, size, block, block, 0, 0, leading)

    def local_part(self, whole):
        return np.asfortranarray(whole[np.ix_(self.rows, self.columns)])

    def barrier(self):
        self.library.Cblacs_barrier(self.context, b"All")

    def multiply(self, a, b, out):
        size = byref(c_int(self.size))
        first = byref(c_int(1))

        def described(local):
            return ctypes.c_void_p(local.ctypes.data), first, first, self.descriptor

        alpha, beta = byref(c_double(1)), byref(c_double(0))
        self.library.pdgemm_(b"N", b"N", size, size, size, alpha, *described(a), *described(b), beta, *described(out))


def time_chain(grid, factors, repeats):
    """Return the best time and the local part of the result. The results' memory is allocated and touched before."""
    first, *others = factors
    outputs = [np.ones_like(first) for _ in others]
    times = []
    for _ in range(repeats):
        grid.barrier()
        start = time.perf_counter()
        left = first
        for right, out in zip(others, outputs, strict=True):
            grid.multiply(left, right, out)
            left = out
        grid.barrier()
        times.append(time.perf_counter() - start)
    return min(times), outputs[-1]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("library")
    parser.add_argument("folder")
    parser.add_argument("size", type=int)
    parser.add_argument("repeats", type=int)
    parser.add_argument("blocks", type=int, nargs="+")
    arguments = parser.parse_args()
    size = arguments.size
    library = ctypes.CDLL(arguments.library, ctypes.RTLD_GLOBAL)
    rank = c_int()
    library.Cblacs_pinfo(byref(rank), byref(c_int()))
    matrices = [matrix(number, size) for number in range(max(CASES.values()))]
    trials = []
    for shape, block in itertools.product(GRIDS, arguments.blocks):
        grid = Grid(library, shape, size, block)
        factors = [grid.local_part(each) for each in matrices]
        for case, count in CASES.items():
            seconds, result = time_chain(grid, factors[:count], arguments.repeats)
            probed = np.zeros(size)
            probed[grid.rows] = result @ probe(size)[grid.columns]
            how = f"{shape[0]} × {shape[1]} grid, blocks of {block}"
            trials.append({"case": case, "how": how, "seconds": seconds, "probed": probed.tolist()})
        library.Cblacs_gridexit(grid.context)
    write_report(arguments.folder, rank.value, trials)
    library.Cblacs_exit(0)


if __name__ == "__main__":
    main()
