"""Recognises the tensors whose elements are all one number."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from daskmap.io.generated import ConstantFill, GeneratedSource
from daskmap.ops.windows import Sliding
from daskmap.program.values import Value, View


def constant_of(value: Value) -> np.generic | None:
    """Return the number in each element of the value, if it is known to have just one."""
    if isinstance(value, GeneratedSource) and isinstance(value.function, ConstantFill):
        return value.function.value
    return None


def without_windowed_constants(operands: Sequence[Any]) -> list[Any]:
    """Return the operands of an elementwise function, with a number for each constant of the shape of some windows.

    `zeros_like` of sliding windows would otherwise be built, though they never are.
    """
    shapes = {each.shape for each in operands if isinstance(each, View) and Sliding.of(each.value)}
    numbers = (
        constant_of(each.value) if isinstance(each, View) and each.shape in shapes else None for each in operands
    )
    return [each if number is None else number for each, number in zip(operands, numbers, strict=True)]
