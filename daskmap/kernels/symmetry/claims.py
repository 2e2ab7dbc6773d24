"""Refuses data that lacks the symmetry which was declared for it."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from daskmap.program.box import Box, Shape
from daskmap.program.expr import is_inexact
from daskmap.program.op import Array, DType
from daskmap.program.symmetry.groups import Permutation

Claim = Permutation | None
"""That a tensor has a permutation; or for None, that it is zero wherever its charges do not add up."""


def tolerance(dtype: DType) -> float:
    """Return the error that counts as rounding, as a fraction of the largest element: half the digits."""
    import ml_dtypes

    return float(ml_dtypes.finfo(dtype).eps) ** 0.5 if is_inexact(dtype) else 0.0


def refuse(claim: Claim, name: str, element: Shape, error: Any) -> ValueError:
    """Return the error for an element that breaks a claim by so much."""
    if claim is None:
        reason = f"its charges do not add up to the total, yet its magnitude is {error:.3g}"
    else:
        expected = f"{'minus ' if claim.sign < 0 else ''}{list(claim.apply(element))}"
        reason = f"the permutation {claim.axes} makes it equal to {expected}, yet they differ by {error:.3g}"
    return ValueError(f"{name} lacks its declared symmetry at element {list(element)}: {reason}")


@dataclass(frozen=True)
class PassIfTrue:
    """Hands its first tile on. The next is the largest magnitude; then each claim has its worst error and its place."""

    name: str
    shape: Shape
    claims: tuple[Claim, ...]

    def __call__(self, box: Box, tile: Array, largest: Array, *findings: Array) -> Array:
        for claim, error, position in zip(self.claims, findings[::2], findings[1::2], strict=True):
            if float(error) > tolerance(tile.dtype) * float(largest):
                element = tuple(map(int, np.unravel_index(int(position), self.shape)))
                raise refuse(claim, self.name, element, float(error))
        return tile
