"""Sums of float32 along each axis: daskmap's time and error beside NumPy's, in this process.

python benchmarks/float32_sums.py
"""

import argparse
from collections.abc import Callable
from typing import Any

import numpy as np
from timing import best_seconds

import daskmap as dm

FORMULAS: dict[str, Callable[[Any], Any]] = {"x": lambda x: x, "exp(-x * x)": lambda x: np.exp(-x * x)}


def measure(formula: Callable[[Any], Any], x: Any, axis: int, exact: Any) -> str:
    """Return the best time, and the largest relative error."""

    def run() -> Any:
        return np.asarray(formula(x).sum(axis))

    error = abs(run() / exact - 1).max()
    return f"{best_seconds(run)[0] * 1e3:8.1f} ms {error:8.1e}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--elements", type=int, default=1 << 26)
    elements = parser.parse_args().elements
    print(f"{'terms':12} {'columns':>7} axis {'daskmap':>20} {'NumPy':>20}")
    for columns in (64, 8192):
        x = np.random.default_rng(0).random((elements // columns, columns), "float32")
        for name, formula in FORMULAS.items():
            for axis in (0, 1):
                exact = formula(x).sum(axis, "float64")
                ours = measure(formula, dm.asarray(x), axis, exact)
                print(f"{name:12} {columns:7} {axis:4} {ours} {measure(formula, x, axis, exact)}")


if __name__ == "__main__":
    main()
