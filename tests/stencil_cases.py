"""Grids and stencils to test with."""

from dataclasses import dataclass

import numpy as np
from hypothesis import strategies as st
from stencil_answers import by_numpy

BOUNDARIES = ("fixed", "periodic", "constant", "reflect")


def grid(shape, dtype="float64", seed=0):
    return np.random.default_rng([seed, *shape]).random(shape).astype(dtype)


def heat(u):
    return u[0, 0] + 0.2 * (u[-1, 0] + u[1, 0] + u[0, -1] + u[0, 1] - 4 * u[0, 0])


def neighbours(u, rank):
    """The sum of the cells on either side, along each axis."""
    return sum(u[tuple(by * (n == axis) for n in range(rank))] for axis in range(rank) for by in (-1, 1))


@dataclass(frozen=True)
class Case:
    x: np.ndarray
    steps: int
    boundary: tuple
    offsets: tuple
    kind: str
    coefficients: tuple

    def update(self, u, *fields):
        cells = [u[offset] for offset in self.offsets]
        if fields:
            cells[0] = cells[0] * fields[0][self.offsets[-1]]
        if self.kind == "maximum":  # Neither a sum nor a star, in any order of planes.
            return np.maximum(0.5 * cells[-1], 0.75 * np.abs(cells[len(cells) // 2] - cells[0])) + 0.125
        if self.kind == "symmetric":
            cells += [u[-first, *others] for first, *others in self.offsets]
            return sum(cells) / len(cells)
        total = sum((n + 1) * cell * (-1) ** (n // 2) for n, cell in enumerate(cells)) / len(cells) ** 2
        return np.sqrt(total * total + 1) - 0.5 if self.kind == "root" else total

    @property
    def arguments(self):
        return self.update, self.x, self.steps, self.boundary

    @property
    def keywords(self):
        return {"value": 0.625, "coefficients": self.coefficients}

    @property
    def expected(self):
        return by_numpy(*self.arguments, **self.keywords)


@st.composite
def cases(draw, most_steps=9):
    rank, dtype = draw(st.integers(1, 3)), draw(st.sampled_from(["float32", "float64"]))
    rng = np.random.default_rng(draw(st.integers(0, 2**32)))
    shape = tuple(int(rng.integers(1, 5 if rng.random() < 0.15 else (300, 70, 26)[rank - 1])) for _ in range(rank))
    radii = rng.integers(0, (5, 4, 3)[rank - 1], rank)
    offsets = rng.integers(-radii, radii + 1, (rng.integers(1, 7), rank))
    if draw(st.booleans()):  # A star.
        offsets *= np.eye(rank, dtype=int)[rng.integers(rank, size=len(offsets))]
    field = grid([n if rng.random() < 0.7 else 1 for n in shape], dtype, seed=1)
    return Case(
        grid(shape, dtype),
        int(rng.integers(1, most_steps + 1)),
        tuple(rng.choice(BOUNDARIES, rank).tolist()),
        tuple(map(tuple, offsets.tolist())),
        str(rng.choice(["linear", "root", "maximum", "symmetric"])),
        (field,) * draw(st.booleans()),
    )
