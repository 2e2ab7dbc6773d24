"""AN5D's 21 stencils in float32, beside Devito and pystencils on as many threads. Both peers need a C++ compiler."""

import argparse
import os
import sys
import time

import numpy as np
from printing import geometric_mean, print_host, print_row
from stencils_in_c import BENCHMARKS
from timing import seconds_of

import daskmap as dm
from daskmap.kernels.threads import max_threads
from daskmap.prepared import StencilSweep

SHAPES = {2: (8192, 8192), 3: (384, 384, 384)}
HUGE_PAGES = "glibc.malloc.hugetlb=1"
"""NumPy asks for huge pages by itself. Devito's arrays get them only so."""


def steps_for(benchmark):
    """Fewer for the costly ones, which gain little from blocking in time."""
    points = len(benchmark.offsets)
    return 100 if points <= 7 else 24 if points <= 27 else 8 if points <= 125 else 2


def ours(benchmark, x, steps):
    sweep, out = StencilSweep(dm.Stencil.from_c(benchmark.source), x, steps), np.empty_like(x)
    return [lambda: sweep(x, out=out)]


def by_devito(benchmark, x, steps):
    """With its default optimisations, and the block sizes that its aggressive autotuner picks."""
    import devito
    import sympy

    devito.configuration["language"], devito.configuration["log-level"] = "openmp", "ERROR"
    grid = devito.Grid(tuple(n - 2 * benchmark.radius for n in x.shape), dtype=np.float32)
    u = devito.TimeFunction(name="u", grid=grid, space_order=benchmark.radius)

    def cell(offset):
        return u[grid.stepping_dim, *(axis + by for axis, by in zip(grid.dimensions, offset, strict=True))]

    operator = devito.Operator(devito.Eq(u.forward, benchmark.formula(cell, sqrt=sympy.sqrt)))
    u.data_with_halo[:] = x
    tuned = operator.arguments(time_M=200, nthreads=max_threads(), autotune=("aggressive", "destructive"))
    sizes = {name: size for name, size in tuned.items() if name.endswith("_size") and "blk" in name}
    u.data_with_halo[:] = x

    def run():
        operator.apply(time_M=steps - 1, nthreads=max_threads(), **sizes)
        return np.asarray(u.data_with_halo[steps % 2])

    return [run]


def by_pystencils(benchmark, x, steps):
    """For arrays of this very shape; vectorised by itself, and by the compiler."""
    import pystencils
    import sympy

    def variant(vectorises):
        buffers = [x.copy(), x.copy()]
        old, new = (pystencils.Field.create_from_numpy_array(name, x) for name in ("old", "next"))
        config = pystencils.CreateKernelConfig(target=pystencils.Target.CurrentCPU, default_dtype="float32")
        config.cpu.openmp.enable, config.cpu.openmp.num_threads = True, max_threads()
        config.cpu.vectorize.enable, config.cpu.vectorize.assume_inner_stride_one = vectorises, True
        update = pystencils.Assignment(new.center, benchmark.formula(old.__getitem__, sqrt=sympy.sqrt))
        kernel = pystencils.create_kernel(update, config).compile()

        def run():
            for step in range(steps):
                kernel(old=buffers[step % 2], next=buffers[1 - step % 2])
            return buffers[steps % 2]

        return run

    return [variant(True), variant(False)]


def seconds(run):
    time.sleep(0.1)  # OpenMP's threads spin for a while after their work.
    return seconds_of(run)


def race(benchmark, rounds):
    """Gcell/s of each side. A first run of each is checked against ours, and is not timed."""
    x, steps = 1000 * np.random.default_rng(0).random(SHAPES[benchmark.rank], np.float32), steps_for(benchmark)
    sides = [side(benchmark, x, steps) for side in (ours, by_devito, by_pystencils)]
    expected = sides[0][0]()
    for run in (run for side in sides[1:] for run in side):
        assert np.abs(run() - expected).mean() < 2e-5 * expected.mean()
    times = [[min(map(seconds, side)) for side in sides] for _ in range(rounds)]
    return steps, (x.size * steps / 1e9 / np.min(times, axis=0)).tolist()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=list(BENCHMARKS), help="default: all")
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    if os.environ.get("GLIBC_TUNABLES") != HUGE_PAGES:
        os.execve(sys.executable, sys.orig_argv, os.environ | {"GLIBC_TUNABLES": HUGE_PAGES})
    sys.setrecursionlimit(100_000)  # pystencils recurses into a sum of hundreds of terms.
    print_host()
    print_row(f"Gcell/s, {max_threads()} threads", "steps", "daskmap", "Devito", "pystencils", "ratio", heading=True)
    ratios = []
    for name in arguments.names:
        steps, rates = race(BENCHMARKS[name], arguments.rounds)
        ratios.append(rates[0] / max(rates[1:]))
        print_row(name, steps, *(f"{rate:.3g}" for rate in rates), ratios[-1])
    print_row("mean", "", "", "", "", geometric_mean(ratios))


if __name__ == "__main__":
    main()
