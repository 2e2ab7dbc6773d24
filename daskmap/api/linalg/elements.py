"""Sizes of a tensor's elements, for the iterations of linear algebra."""

from daskmap.api.numpy.ufuncs import where
from daskmap.api.operands import apply_elementwise
from daskmap.api.tensor import Tensor
from daskmap.ops.reduction import Axis


def frobenius_norm(tensor: Tensor, axis: Axis = None) -> Tensor:
    """Return the root of the sum of the squared magnitudes."""
    reals = abs(tensor) if tensor.dtype.kind == "c" else tensor
    return apply_elementwise("sqrt", (reals**2).sum(axis))


def largest_magnitude(tensor: Tensor) -> Tensor:
    """Return a number to divide the tensor by: its largest magnitude, or 1 if all are 0."""
    largest = abs(tensor).max()
    return where(largest == 0, 1, largest)
