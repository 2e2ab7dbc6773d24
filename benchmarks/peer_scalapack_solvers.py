"""One MPI rank of ScaLAPACK's side of `linalg.py`, which starts it. It calls `pdpotrf`, `pdgesv` and `pdsyevd`."""

import argparse
import ctypes
import itertools
import time
from ctypes import byref, c_int

import numpy as np
from peer_products import matrix, probe, write_report
from peer_scalapack import GRIDS, Grid


def general(size):
    return matrix(0, size) - 0.5


def definite(size):
    unshifted = general(size)
    return unshifted + unshifted.T + size**0.5 * np.eye(size)


def pointer(array):
    return array.ctypes.data_as(ctypes.c_void_p)


def call(grid, name, *arguments):
    """Integers go by reference, and so does the status after them."""
    status = c_int()
    converted = (byref(c_int(each)) if isinstance(each, int) else each for each in arguments)
    getattr(grid.library, name)(*converted, byref(status))
    if status.value:
        raise RuntimeError(f"{name} gave the status {status.value}")


def described(grid, local):
    return pointer(local), 1, 1, grid.descriptor


def cholesky(grid, local):
    """Each of these prepares a call, and returns it with a function that gives this rank's part of a check."""

    def checked():
        diagonal = np.zeros(grid.size)
        on_diagonal = np.intersect1d(grid.rows, grid.columns, return_indices=True)
        diagonal[on_diagonal[0]] = local[on_diagonal[1:]]
        return diagonal

    return lambda: call(grid, "pdpotrf_", b"L", grid.size, *described(grid, local)), checked


def solve(grid, local):
    sides = np.zeros(local.shape, order="F")
    has_sides = grid.columns[0] == 0
    sides[:, 0] = probe(grid.size)[grid.rows]
    pivots = np.zeros(2 * grid.size, np.intc)

    def checked():
        solution = np.zeros(grid.size)
        solution[grid.rows] = sides[:, 0] * has_sides
        return solution

    arguments = (grid.size, 1, *described(grid, local), pointer(pivots), *described(grid, sides))
    return lambda: call(grid, "pdgesv_", *arguments), checked


def eigh(grid, local):
    values = np.zeros(grid.size)
    vectors = np.ones_like(local)

    def run(work, work_size, integers):
        results = (pointer(values), *described(grid, vectors))
        workspace = (pointer(work), work_size, pointer(integers), len(integers))
        call(grid, "pdsyevd_", b"V", b"L", grid.size, *described(grid, local), *results, *workspace)

    integers = np.zeros(8 * grid.size, np.intc)
    wanted = np.zeros(1)
    run(wanted, -1, integers)
    work = np.ones(2 * int(wanted[0]))
    return lambda: run(work, len(work), integers), lambda: values * (grid.rows[0] == grid.columns[0] == 0)


CASES = {"cholesky": (definite, cholesky), "solve": (general, solve), "eigh": (definite, eigh)}


def time_once(grid, whole, prepare):
    """The matrix is dealt out, and all memory is touched, before the clock starts."""
    run, checked = prepare(grid, grid.local_part(whole))
    grid.barrier()
    start = time.perf_counter()
    run()
    grid.barrier()
    return time.perf_counter() - start, checked()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("library")
    parser.add_argument("folder")
    parser.add_argument("case", choices=CASES)
    parser.add_argument("size", type=int)
    parser.add_argument("blocks", type=int, nargs="+")
    arguments = parser.parse_args()
    library = ctypes.CDLL(arguments.library, ctypes.RTLD_GLOBAL)
    rank = c_int()
    library.Cblacs_pinfo(byref(rank), byref(c_int()))
    make, prepare = CASES[arguments.case]
    whole = make(arguments.size)
    trials = []
    for shape, block in itertools.product(GRIDS, arguments.blocks):
        grid = Grid(library, shape, arguments.size, block)
        seconds, checked = time_once(grid, whole, prepare)
        how = f"{shape[0]} × {shape[1]} grid, blocks of {block}"
        trials.append({"how": how, "seconds": seconds, "probed": checked.tolist()})
        library.Cblacs_gridexit(grid.context)
    write_report(arguments.folder, rank.value, trials)
    library.Cblacs_exit(0)


if __name__ == "__main__":
    main()
