"""100 steps of the 5-point stencil on two workers, beside `dask.array.map_overlap`. The grid is resident."""

import dask
import dask.array as da
import distributed
import numpy as np
from cluster_timing import timed
from printing import print_host, print_row
from stencils_in_c import BENCHMARKS

import daskmap as dm

SHAPE, STEPS, BENCHMARK = (8192, 8192), 100, BENCHMARKS["j2d5pt"]
CHUNKS = ("auto", (4096, 8192), (2048, 2048), (1024, 1024), (512, 512))
DEPTHS = (1, 10, 25, 50, 100)


def stepped(block, steps):
    """The outer cells stay, which is right at the grid's edge and is trimmed elsewhere."""
    block, (rows, columns) = block.copy(), block.shape

    def shifted(by):
        return block[1 + by[0] : rows - 1 + by[0], 1 + by[1] : columns - 1 + by[1]]

    for _ in range(steps):
        block[1:-1, 1:-1] = BENCHMARK.formula(shifted)
    return block


def by_dask(x, depth):
    """`depth` steps for each exchange."""
    for _ in range(STEPS // depth):
        x = x.map_overlap(stepped, depth=depth, boundary="none", steps=depth, meta=x._meta)
    return x


def main():
    print_host()
    stencil, grid = dm.Stencil.from_c(BENCHMARK.source), np.random.default_rng(0).random(SHAPE, np.float32)
    with dm.local_cluster(1, 2) as client:
        x = dm.asarray(grid).persist(spread=True)
        dm.wait(x)

        def ours():
            return timed(client, lambda: dm.stencil(stencil, x, STEPS).persist(), dm.wait)

        def theirs(chunks, depth):
            y = dm.asarray(x).to_dask().rechunk(chunks).persist()
            distributed.wait(y)
            return timed(client, lambda: dask.persist(by_dask(y, depth)), distributed.wait)

        first, best = ours(), min(ours() for _ in range(3))
        plan = dm.plan(dm.stencil(stencil, x, STEPS))
        print(plan, end="\n\n")
        expected = by_dask(da.from_array(grid[:300, :300], chunks=150), 10).compute()[:200, :200]
        np.testing.assert_allclose(dm.stencil(stencil, x, STEPS)[:200, :200].compute(), expected, rtol=1e-4)

        print_row("", "s", "ratio", heading=True)
        print_row(f"daskmap (its first call: {first:.2f} s)", best, "")
        runs = [("auto", 1), *((chunks, 25) for chunks in CHUNKS)]
        times = {run: theirs(*run) for run in runs}
        chunks, _ = min(times, key=times.get)
        times |= {(chunks, d): theirs(chunks, d) for d in DEPTHS if d > 1 and (chunks, d) not in times}
        for (chunks, depth), seconds in times.items():
            print_row(f"map_overlap, chunks {chunks}, {depth} steps an exchange", seconds, seconds / best)
        print_row("daskmap, again", min(ours() for _ in range(3)), "")


if __name__ == "__main__":
    main()
