"""Batch-reduce GEMM beside libxsmm, on one thread. Needs gcc and Debian's libxsmm-dev.

Both kernels are called from a loop in C, on the same aligned arrays. The last column is a checked call from Python.
"""

import ctypes
import subprocess
import tempfile
from functools import partial
from pathlib import Path

import numpy as np
from printing import geometric_mean, print_host, print_row
from timing import best_seconds

from daskmap import tpp
from daskmap.kernels import brgemm
from daskmap.kernels.arrays import address
from daskmap.kernels.codegen import slots
from daskmap.kernels.codegen.cpu import processor
from daskmap.kernels.transpose import contiguous_copy

SIZES = [8, 12, 16, 23, 32, 48, 64, 96, 128]
COUNT = 16


def harness():
    with tempfile.TemporaryDirectory() as directory:
        source, library = Path(__file__).with_name("xsmm.c"), Path(directory) / "xsmm.so"
        libraries = ["-lxsmm", "-lxsmmnoblas", "-lpthread", "-ldl", "-lm"]
        subprocess.run(["gcc", "-O2", "-shared", "-fPIC", source, *libraries, "-o", library], check=True)
        loaded = ctypes.CDLL(library)
    pointer, number = ctypes.c_void_p, ctypes.c_long
    loaded.dispatch.restype = pointer
    loaded.repeat_theirs.argtypes = [pointer] * 4 + [number] * 2
    loaded.repeat_ours.argtypes = [pointer, ctypes.c_char_p, number]
    return loaded


def rates(loops, size, dtype):
    """GFLOP/s of libxsmm, of daskmap, and of daskmap from Python."""
    a, b = map(contiguous_copy, np.random.default_rng(0).standard_normal((2, COUNT, size, size), dtype))
    c, flops = contiguous_copy(np.zeros((size, size), dtype)), 2 * COUNT * size**3
    batch = tpp.Batch(tpp.Tile.of(c))
    kernel = tpp.dispatch(tpp.brgemm, batch, batch, c)
    function = brgemm.load_kernel(kernel._equation.stages[0].action.product, processor())
    arguments = slots([COUNT, address(a), a.strides[0], address(b), b.strides[0], address(c), address(c)])
    contenders = [partial(loops.repeat_ours, ctypes.cast(function, ctypes.c_void_p), arguments)] + [
        partial(loops.repeat_theirs, loops.dispatch(size, a.itemsize, unroll), *map(address, (a, b, c)), COUNT)
        for unroll in (0, COUNT)
    ]
    for contender in contenders:
        c[...] = 0
        contender(1)
        np.testing.assert_allclose(c, (a @ b).sum(0), atol=1e-3)
    times = -(-(10**9) // flops)
    ours, *theirs, checked = best_seconds(*(partial(f, times) for f in contenders), partial(kernel, a, b, c, out=c))
    return [flops / seconds / 1e9 for seconds in (min(theirs) / times, ours / times, checked)]


def main():
    print_host()
    loops = harness()
    print_row(f"GFLOP/s, {COUNT} blocks", "size", "libxsmm", "daskmap", "ratio", "from Python", heading=True)
    for dtype in ("float32", "float64"):
        ratios = []
        for size in SIZES:
            theirs, ours, checked = rates(loops, size, dtype)
            ratios.append(ours / theirs)
            print_row(dtype, size, theirs, ours, ratios[-1], checked)
        print_row(dtype, "mean", "", "", geometric_mean(ratios), "")


if __name__ == "__main__":
    main()
