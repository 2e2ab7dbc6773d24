"""The 21 stencils on which AN5D was measured (Matsumura et al., CGO 2020), as C, with weights of our own.

Each is a whole file that defines `void sweep(int steps, const int n[], real *buffers)`. A linear one's weights are all
different, so that a swapped neighbour shows, and sum to one, so that values neither overflow nor become denormal.
"""

import itertools
from dataclasses import dataclass
from functools import reduce
from operator import add

import numpy as np

_FILE = """\
/* {name} */
#include <math.h>

#ifndef REAL
#define REAL float
#endif
#define RADIUS {radius}
typedef REAL real;

void sweep(int steps, const int n[], real *buffers)
{{
    const int {extents};
    real (*A){shape} = (void *)buffers;

#pragma scop
    for (int t = 0; t < steps; t++)
{loops}
{indent}A[(t + 1) % 2]{cell} =
{indent}    {formula};
#pragma endscop
}}
"""


@dataclass(frozen=True)
class Benchmark:
    name: str
    rank: int
    radius: int
    is_box: bool
    divides: bool = False
    """The Jacobi stencils divide their sum by a constant."""

    @property
    def offsets(self):
        box = itertools.product(range(-self.radius, self.radius + 1), repeat=self.rank)
        return [offset for offset in box if self.is_box or np.count_nonzero(offset) <= 1]

    def formula(self, cell, number=float, sqrt=np.sqrt):
        """In terms of `cell(offset)`, for whatever has arithmetic."""
        if self.name == "gradient2d":
            centre = cell((0, 0))
            slopes = [centre - cell(offset) for offset in self.offsets if any(offset)]
            return centre + number(1) / sqrt(reduce(add, (slope * slope for slope in slopes), number(1e-4)))
        weights = np.random.default_rng(len(self.offsets)).permutation(len(self.offsets)) + len(self.offsets) + 0.5
        factors = weights if self.divides else weights / weights.sum()
        total = reduce(add, (number(float(f)) * cell(offset) for f, offset in zip(factors, self.offsets, strict=True)))
        return total / number(float(weights.sum())) if self.divides else total

    @property
    def source(self):
        indices, indent = "ijk"[: self.rank], "    " * (self.rank + 2)

        def cell(offset):
            shifts = (f" {'+-'[by < 0]} {abs(by)}" if by else "" for by in offset)
            subscripts = map(add, indices, shifts)
            return _Text("A[t % 2]" + "".join(f"[{each}]" for each in subscripts))

        formula = self.formula(cell, lambda number: _Text(f"{np.float32(number)!s}f"), lambda x: _Text(f"sqrt({x})"))
        return _FILE.format(
            name=self.name,
            radius=self.radius,
            extents=", ".join(f"n{index} = n[{axis}]" for axis, index in enumerate(indices)),
            shape="".join(f"[n{index}]" for index in indices),
            loops="\n".join(
                f"{'    ' * depth}for (int {i} = RADIUS; {i} < n{i} - RADIUS; {i}++)"
                for depth, i in enumerate(indices, 2)
            ),
            indent=indent,
            cell="".join(f"[{index}]" for index in indices),
            formula=formula.replace("\n", f"\n{indent}    "),
        )


class _Text(str):
    """Arithmetic that writes C."""

    def __add__(self, other):
        return _Text(f"{self} +\n{other}")

    def __sub__(self, other):
        return _Text(f"({self} - {other})")

    def __mul__(self, other):
        return _Text(f"{self} * {other}")

    def __truediv__(self, other):
        return _Text(f"({self}) / {other}" if "\n" in self else f"{self} / {other}")


BENCHMARKS = {
    each.name: each
    for each in [
        Benchmark("j2d5pt", 2, 1, is_box=False, divides=True),
        Benchmark("j2d9pt", 2, 2, is_box=False, divides=True),
        Benchmark("j2d9pt-gol", 2, 1, is_box=True, divides=True),
        Benchmark("gradient2d", 2, 1, is_box=False),
        Benchmark("j3d27pt", 3, 1, is_box=True, divides=True),
        *(
            Benchmark(f"{shape}{rank}d{radius}r", rank, radius, shape == "box")
            for rank in (2, 3)
            for shape in ("star", "box")
            for radius in (1, 2, 3, 4)
        ),
    ]
}

if __name__ == "__main__":
    import argparse

    parser = argparse.ArgumentParser(description="Prints one of AN5D's benchmarks as C.")
    parser.add_argument("name", choices=BENCHMARKS)
    print(BENCHMARKS[parser.parse_args().name].source, end="")
