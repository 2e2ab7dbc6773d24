"""NumPy's functions whose elements follow from their positions: grids, identities and triangles."""

import operator
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from daskmap.api.creation import arange
from daskmap.api.device import check_device
from daskmap.api.dispatch import implements
from daskmap.api.inputs import as_shape, asarray
from daskmap.api.numpy.arranging import broadcast_arrays
from daskmap.api.numpy.axes import moveaxis, ravel
from daskmap.api.numpy.dtypes import result_type
from daskmap.api.numpy.ufuncs import where
from daskmap.api.operands import apply_elementwise
from daskmap.api.tensor import Tensor, TensorLike


@implements(np.linspace)
def linspace(
    start: TensorLike,
    stop: TensorLike,
    num: int = 50,
    endpoint: bool = True,
    retstep: bool = False,
    dtype: DTypeLike | None = None,
    axis: int = 0,
    *,
    device: str | None = None,
) -> Any:
    """Make evenly spaced numbers between two ends, on the workers, as `numpy.linspace` does.

    Parameters
    ----------
    start, stop : scalar, Tensor or array_like
        The ends. Arrays broadcast, and give a sequence for each element.
    num : int, default 50
        How many numbers to make.
    endpoint : bool, default True
        Whether `stop` is the last of them, or would be the next.
    retstep : bool, default False
        Whether to return the spacing too.
    dtype : dtype, optional
        The type of the result. By default that of the ends, but float64 for integers.
    axis : int, default 0
        The axis of the result along which the numbers run.
    device : str, optional
        It has no effect, since the plan decides where the tiles lie.

    Returns
    -------
    Tensor, or a Tensor and the spacing

    Examples
    --------
    >>> dm.linspace(0, 1, 5).compute()
    array([0.  , 0.25, 0.5 , 0.75, 1.  ])
    """
    check_device(device)
    (count,) = as_shape(num)
    ends = [each if np.isscalar(each) else asarray(each) for each in (start, stop)]
    working = result_type(*ends, 1.0)
    first, last = (each.astype(working) if isinstance(each, Tensor) else working.type(each) for each in ends)
    distance = last - first
    intervals = count - 1 if endpoint else count
    step = distance / max(intervals, 1)

    positions = arange(count)[(..., *[None] * distance.ndim)]
    numbers = positions.astype(working) * step + first
    if endpoint and count > 1:
        numbers = where(positions == intervals, last, numbers)
    if dtype is not None:
        numbers = apply_elementwise("floor", numbers) if np.dtype(dtype).kind in "iu" else numbers
        numbers = numbers.astype(dtype)
    if axis:
        numbers = moveaxis(numbers, 0, axis)
    return (numbers, step if intervals > 0 else np.nan) if retstep else numbers


@implements(np.meshgrid)
def meshgrid(*xi: TensorLike, copy: bool = True, sparse: bool = False, indexing: str = "xy") -> tuple[Tensor, ...]:
    """Return the coordinates of each point of a grid, as `numpy.meshgrid` does.

    Parameters
    ----------
    *xi : Tensor or array_like
        The coordinates along each axis.
    copy : bool, default True
        It has no effect, since Tensors never share changes.
    sparse : bool, default False
        Whether each result keeps an extent of 1 along the other axes, to be broadcast later.
    indexing : {"xy", "ij"}, default "xy"
        With "ij" the axes are in the order of the arguments, and with "xy" the first two are swapped.

    Returns
    -------
    tuple of Tensors

    Examples
    --------
    >>> x, y = dm.meshgrid([1, 2, 3], [10, 20])
    >>> (x + y).compute()
    array([[11, 12, 13],
           [21, 22, 23]])
    """
    if indexing not in ("xy", "ij"):
        raise ValueError(f"meshgrid: indexing must be 'xy' or 'ij', not {indexing!r}")
    axes = list(range(len(xi)))
    if indexing == "xy":
        axes[:2] = axes[:2][::-1]
    lines = []
    for axis, coordinates in zip(axes, xi, strict=True):
        key = tuple(slice(None) if each == axis else None for each in range(len(xi)))
        lines.append(ravel(coordinates)[key])
    return tuple(lines) if sparse else broadcast_arrays(*lines)


@implements(np.eye)
def eye(
    N: int,
    M: int | None = None,
    k: int = 0,
    dtype: DTypeLike | None = "float64",
    order: str = "C",
    *,
    device: str | None = None,
) -> Tensor:
    """Make a matrix with ones on a diagonal and zeros elsewhere, on the workers, as `numpy.eye` does.

    Parameters
    ----------
    N, M : int
        The numbers of rows and of columns. By default the matrix is square.
    k : int, default 0
        How far the diagonal lies above the main one, or below it if negative.
    dtype : dtype, default float64
        The type of its elements.
    order, device : str, optional
        They have no effect, since the plan decides where and how the tiles lie.

    Returns
    -------
    Tensor

    Examples
    --------
    >>> dm.eye(2, 3, k=1).compute()
    array([[0., 1., 0.],
           [0., 0., 1.]])
    """
    check_device(device)
    diagonal, columns = _columns_of_diagonal(N, N if M is None else M, k)
    return (columns == diagonal).astype(np.dtype(dtype))


@implements(np.identity)
def identity(n: int, dtype: DTypeLike | None = None) -> Tensor:
    """Make the identity matrix, on the workers."""
    return eye(n, dtype=dtype)


@implements(np.tril)
def tril(m: TensorLike, k: int = 0) -> Tensor:
    """Return each matrix of `m` with zeros above diagonal `k`, as `numpy.tril` does.

    Examples
    --------
    >>> dm.tril([[1, 2], [3, 4]]).compute()
    array([[1, 0],
           [3, 4]])
    """
    return _keep_triangle("less_equal", asarray(m), k)


@implements(np.triu)
def triu(m: TensorLike, k: int = 0) -> Tensor:
    """Return each matrix of `m` with zeros below diagonal `k`, as `numpy.triu` does.

    Examples
    --------
    >>> dm.triu([[1, 2], [3, 4]], k=1).compute()
    array([[0, 2],
           [0, 0]])
    """
    return _keep_triangle("greater_equal", asarray(m), k)


def _keep_triangle(comparison: str, matrices: Tensor, offset: int) -> Tensor:
    """Keep the elements whose column compares so with the diagonal's. A vector stands for each row of a square."""
    if not matrices.ndim:
        raise ValueError("a triangle needs a matrix, and the tensor has no axes")
    row_count = matrices.shape[-min(matrices.ndim, 2)]
    diagonal, columns = _columns_of_diagonal(row_count, matrices.shape[-1], offset)
    return where(apply_elementwise(comparison, columns, diagonal), matrices, matrices.dtype.type(0))


def _columns_of_diagonal(row_count: int, column_count: int, offset: int) -> tuple[Tensor, Tensor]:
    """Return the column of a diagonal in each row, and the number of each column, which broadcast to the matrix."""
    rows, columns = as_shape((row_count, column_count))
    first = operator.index(offset)
    return arange(first, first + rows)[:, None], arange(columns)
