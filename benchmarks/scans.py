"""`cumsum`, `argmin` and a moving sum beside dask.array, on the same two workers, with the operand resident.

Both sides read the same persisted dask.array, whose rows are cut into 2 chunks and into 8. Each time covers building
the expression, `persist` and `wait`, and is the best of the repeats. Each side's time is that of its better chunks, and
dask.array's is that of its fastest method.
"""

import argparse
import math
from functools import partial

import dask.array as da
import distributed
import numpy as np
from cluster_timing import timed
from numpy.lib.stride_tricks import sliding_window_view
from printing import geometric_mean, print_host, print_row

import daskmap as dm

ROW_CHUNKS = (2, 8)
WINDOW = 31


def moving_sum(x, axis):
    return sliding_window_view(x, WINDOW, axis).sum(-1)


def cases(side):
    """Yield each case's name, its shape, its function, and dask.array's further forms of that."""
    matrix = (side, side)
    for shape, axis in [((side * side,), 0), (matrix, 0), (matrix, 1)]:
        where = f"axis {axis}" if len(shape) > 1 else "vector"
        yield (
            f"cumsum, {where}",
            shape,
            partial(np.cumsum, axis=axis),
            [partial(da.cumsum, axis=axis, method="blelloch")],
        )
        yield f"argmin, {where}", shape, partial(np.argmin, axis=axis), []
    yield "moving sum, axis 0", matrix, partial(moving_sum, axis=0), []


def measure(client, shape, function, other_forms, repeats):
    """Return the best seconds of dask.array and of daskmap."""
    theirs = ours = math.inf
    for chunks in ROW_CHUNKS:
        array = da.random.default_rng(0).random(shape, chunks=(shape[0] // chunks, *shape[1:])).persist()
        distributed.wait(array)
        tensor = dm.asarray(array)
        for _ in range(repeats):
            for form in [function, *other_forms]:
                theirs = min(theirs, timed(client, lambda form=form, x=array: form(x).persist(), distributed.wait))
            ours = min(ours, timed(client, lambda x=tensor: function(x).persist(), dm.wait))
        np.testing.assert_allclose(function(tensor).sum().compute(), function(array).sum().compute())
    return theirs, ours


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help="how the names of the cases start; all by default")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--side", type=int, default=8192, help="each array has this many elements, squared")
    arguments = parser.parse_args()
    print_host()
    print_row("case", "dask.array", "daskmap", "ratio", heading=True)
    ratios = []
    with dm.local_cluster(devices_per_node=2, threads_per_worker=1) as client:
        for name, *case in cases(arguments.side):
            if name.startswith(tuple(arguments.names) or ""):
                theirs, ours = measure(client, *case, arguments.repeats)
                ratios.append(theirs / ours)
                print_row(name, f"{theirs:.3f}", f"{ours:.3f}", ratios[-1])
    print_row("geometric mean", "", "", geometric_mean(ratios))


if __name__ == "__main__":
    main()
