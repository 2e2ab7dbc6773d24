"""Fused chains of ufuncs in one process, on one thread, beside NumPy: whole `compute` calls, results allocated."""

from functools import partial

import ml_dtypes
import numpy as np
from printing import geometric_mean, print_host, print_row
from threadpoolctl import threadpool_limits
from timing import best_seconds

import daskmap as dm

SIZE = 1 << 23
CHAINS = [
    ("sin(x) exp(−y)", ("f4", "f8"), lambda x, y: np.sin(x) * np.exp(-y)),
    ("xʸ + 1", ("f4", "f8"), lambda x, y: x**y + 1),
    ("arctan2(x, y) hypot(x, y)", ("f4", "f8"), lambda x, y: np.arctan2(x, y) * np.hypot(x, y)),
    ("log1p(x) − log10(y)", ("f4", "f8"), lambda x, y: np.log1p(x) - np.log10(y)),
    ("x % y + x // y", ("f8", "i4", "i8"), lambda x, y: x % y + x // y),
    ("x // 7 + y", ("i4", "i8"), lambda x, y: x // 7 + y),
    ("(3x + y) & 63", ("i1", "i8"), lambda x, y: (3 * x + y) & 63),
    ("count of x > y", ("i1", "f4"), lambda x, y: (x > y).sum()),
    ("any x > y + 200", ("f4",), lambda x, y: (x > y + 200).any()),
    ("x conj(y) + 1", ("c8", "c16"), lambda x, y: x * np.conj(y) + 1),
    ("Σ abs(exp(x) y)", ("c8", "c16"), lambda x, y: abs(np.exp(x) * y).sum()),
    ("xy + 1", ("f2", ml_dtypes.bfloat16), lambda x, y: x * y + 1),
]


def operand(seed, dtype):
    real, imaginary = np.random.default_rng(seed).uniform(1, 4, (2, SIZE))
    return {"c": real + 1j * imaginary, "i": 10 * real}.get(dtype.kind, real).astype(dtype)


def main():
    print_host()
    print_row(f"{SIZE:,} elements", "dtype", "daskmap, ms", "NumPy, ratio", heading=True)
    ratios = []
    for name, dtypes, function in CHAINS:
        for dtype in map(np.dtype, dtypes):
            arrays = [operand(seed, dtype) for seed in range(2)]
            tensor = function(*map(dm.asarray, arrays))
            np.testing.assert_allclose(tensor.compute().astype("c16"), function(*arrays).astype("c16"), 1e-4, 1e-5)
            ours, theirs = best_seconds(tensor.compute, partial(function, *arrays), rounds=3)
            ratios.append(theirs / ours)
            print_row(name, dtype, f"{ours * 1e3:.1f}", ratios[-1])
    print_row("mean", "", "", geometric_mean(ratios))


if __name__ == "__main__":
    with threadpool_limits(1):
        main()
