"""Three sweeps of rank-16 CP-ALS on Indian Pines, on two workers, with the cube resident.

All sides take the same steps, in which two modes share a product with the cube. dask.array gets the best of several
chunks, of `einsum` and `tensordot`, and of solving in the graph or on the client.
"""

import itertools
import time
from functools import partial

import dask
import dask.array as da
import distributed
import numpy as np
from example_code import example
from printing import print_host, print_row
from tensorly.datasets import load_indian_pines
from timing import best_seconds

import daskmap as dm

EXAMPLE = example("indian_pines")
CHUNKS = ("auto", (73, -1, -1), (-1, 73, -1), (37, -1, -1), (73, 73, -1))


def by_dask(x, by_tensordot, solves_in_graph):
    def solve(gram, mttkrp):
        if solves_in_graph:
            operands = da.asarray(gram), "rs", mttkrp, "si"
            return da.blockwise(np.linalg.solve, "ri", *operands, concatenate=True, dtype=float).T
        return np.linalg.solve(gram, mttkrp).T

    def settled(array):
        return array if solves_in_graph else array.compute()

    rng, flat = np.random.default_rng(0), da.einsum("ijk,ijk->", x, x)
    squared_norm, (a, b, c) = flat.compute(), (rng.random((extent, EXAMPLE["RANK"])) for extent in x.shape)
    for _ in range(EXAMPLE["SWEEPS"]):
        xc = settled(da.tensordot(x, c, 1) if by_tensordot else da.einsum("ijk,kr->ijr", x, c, optimize=True))
        a = solve((b.T @ b) * (c.T @ c), np.einsum("ijr,jr->ri", xc, b))
        b = solve((a.T @ a) * (c.T @ c), np.einsum("ijr,ir->rj", xc, a))
        gram, ab = (a.T @ a) * (b.T @ b), a[:, None] * b
        if by_tensordot:
            mttkrp = da.tensordot(ab, x, ((0, 1), (0, 1)))
        else:
            mttkrp = da.einsum("ijr,ijk->rk", ab, x, optimize=True)
        c = solve(gram, mttkrp := settled(mttkrp))
        a, b, c, excess = dask.compute(a, b, c, np.sum(gram * (c.T @ c)) - 2 * np.sum(mttkrp.T * c))
    return np.sqrt(1 + excess / squared_norm)


def main():
    print_host()
    cube, cp_als = np.ascontiguousarray(load_indian_pines().tensor), EXAMPLE["cp_als"]
    expected = cp_als(cube)
    with dm.local_cluster(1, 2):
        x = EXAMPLE["placed"](cube)
        dm.wait(x)
        start = time.perf_counter()
        error = abs(cp_als(x) - expected)
        first, screened = time.perf_counter() - start, {}
        arrays = {chunks: da.from_array(cube, chunks).persist() for chunks in CHUNKS}
        distributed.wait(list(arrays.values()))
        for chunks, *style in itertools.product(CHUNKS, (False, True), (False, True)):
            call = partial(by_dask, arrays[chunks], *style)
            assert abs(call() - expected) < 1e-9
            screened[chunks, *style] = best_seconds(call, rounds=2)[0], call
        best, automatic = (min(among, key=lambda key: screened[key][0]) for among in (screened, list(screened)[:4]))
        plain = ("auto", False, True)
        calls = [partial(cp_als, x), *(screened[key][1] for key in (plain, automatic, best)), partial(cp_als, cube)]
        ours, *others = best_seconds(*calls, rounds=7, pause=0.3)  # OpenBLAS spins for a while after its work.
    print_row("", "s", "ratio", heading=True)
    print_row(f"daskmap, whose error is NumPy's to {error:.0e}", f"{ours:.3f}", "")
    print_row("daskmap's first call, which plans", f"{first:.3f}", "")
    names = [
        f"dask.array: chunks {c}, {('einsum', 'tensordot')[t]}, solves in the {('client', 'graph')[g]}"
        for c, t, g in (plain, automatic, best)
    ]
    for name, seconds in zip([*names, "NumPy, in one process"], others, strict=True):
        print_row(name, f"{seconds:.3f}", seconds / ours)


if __name__ == "__main__":
    main()
