"""Matrices of unequal shapes, packed in one array."""

import operator
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Self, Unpack

import numpy as np
from numpy.typing import ArrayLike, NDArray

from daskmap.api.arguments import Location
from daskmap.api.computable import Computable, Unflatten, compute_all, persist_all
from daskmap.api.driver import check_fits_the_client
from daskmap.api.options import Options, has_configured_options
from daskmap.api.tensor import Tensor, TensorLike, computables_in, view_of, wrap_result
from daskmap.formatting import format_count
from daskmap.io.opening import source_for
from daskmap.io.sources import ArraySource, ListSource
from daskmap.kernels.arrays import device_of, on_gpu
from daskmap.kernels.checks import numeric_dtype
from daskmap.kernels.gemm_batch.matrices import ListedMatrices, Matrices, PackedMatrices, check_matrices
from daskmap.kernels.gemm_batch.shapes import Shapes
from daskmap.ops.joining import pack
from daskmap.program.op import DType
from daskmap.program.values import View
from daskmap.runtime.select import find_client

BatchLike = Any
"""A Ragged, a sequence of matrices, or an array of three axes."""


class Ragged(Computable, Sequence[Any]):
    """A sequence of matrices that lie end to end in one flat array or Tensor, each in row-major order.

    `gemm_batch` takes and returns these. `r[i]` and `r[i:j]` are views of `data`, which are lazy if it is. Anything
    elementwise is done on `data`, as in `Ragged(maximum(r.data, 0), r.shapes)`.

    `daskmap.compute`, `daskmap.persist`, `daskmap.wait` and `used_in=` take a Ragged as they take a Tensor.

    Parameters
    ----------
    data : Tensor or array_like
        The elements, along one axis. An array is not copied.
    shapes : array_like of int, shape (n, 2)
        The numbers of rows and columns of each matrix.

    Examples
    --------
    >>> r = dm.Ragged(np.arange(7), [(1, 3), (2, 2)])
    >>> len(r)
    2
    >>> r[1]
    array([[3, 4],
           [5, 6]])
    """

    _compute_eagerly: Callable[[], "Ragged"] | None = None
    """Computes the values without a plan, since planning would take longer than small products do."""

    def __init__(self, data: TensorLike, shapes: ArrayLike) -> None:
        table = np.asarray(shapes)
        if table.ndim and not len(table):
            table = np.empty((0, 2), np.int64)
        if table.shape[1:] != (2,) or table.dtype.kind not in "iu":
            raise ValueError(f"shapes must be pairs of integers, not an array of shape {table.shape} of {table.dtype}")
        is_negative = (table < 0).any(axis=1)
        if is_negative.any():
            raise ValueError(f"shapes[{is_negative.argmax()}] has a negative extent")
        self._packed = PackedMatrices(_array_or_tensor(data, "data"), Shapes.of(table))
        if self.data.shape != (self._packed.shapes.size,):
            raise ValueError(
                f"data has shape {self.data.shape}, but these {len(self)} matrices need ({self._packed.shapes.size},)"
            )

    @classmethod
    def pack(cls, matrices: BatchLike) -> "Ragged":
        """Copy matrices into a new Ragged.

        Parameters
        ----------
        matrices : list of matrices, Ragged, or array of three axes
            The matrices, which are converted to their common dtype.

        Returns
        -------
        Ragged
            It is lazy unless they are all NumPy arrays, or all on one GPU.

        Examples
        --------
        >>> r = dm.Ragged.pack([np.eye(2), np.full((1, 3), 5)])
        >>> r.data
        array([1., 0., 0., 1., 5., 5., 5.])
        >>> r.shapes.tolist()
        [[2, 2], [1, 3]]
        """
        given = matrices_of(matrices, "matrices")
        if isinstance(given, ListedMatrices):
            return cls._of(given.pack(given.dtype))
        return cls._of(PackedMatrices(given.data.copy(), given.shapes))

    @classmethod
    def _of(cls, packed: PackedMatrices) -> Self:
        """Wrap matrices that are packed already, without the constructor's checks."""
        ragged = cls.__new__(cls)
        ragged._packed = packed
        return ragged

    def __reduce__(self) -> tuple[Any, ...]:
        """Leave out `_compute_eagerly`, which holds addresses that are not those of a copy."""
        return self._of, (self._packed,)

    def _flatten(self) -> tuple[View, Unflatten]:
        return view_of(self.data), self._unflatten

    def _unflatten(self, elements: Any) -> Self:
        return self._of(PackedMatrices(wrap_result(elements), self._packed.shapes))

    @property
    def data(self) -> Any:
        """The flat array or Tensor of all the elements."""
        return self._packed.data

    @property
    def shapes(self) -> NDArray[np.int64]:
        """A table with the numbers of rows and columns of each matrix."""
        return self._packed.shapes.table

    @property
    def dtype(self) -> DType:
        """The NumPy type of the elements."""
        return self._packed.dtype

    def __len__(self) -> int:
        return len(self._packed.shapes)

    def __getitem__(self, key: Any) -> Any:
        """Return a matrix or, for a slice, a Ragged. Either is a view of `data`."""
        shapes = self._packed.shapes
        if not isinstance(key, slice):
            number = operator.index(key)
            if not -len(self) <= number < len(self):
                raise IndexError(f"there is no matrix {number} among {len(self)}")
            return self._packed[number % len(self)]
        start, stop, step = key.indices(len(self))
        if step != 1:
            raise IndexError("a slice of a Ragged cannot have a step. Pack the matrices that you want anew.")
        first, last = shapes.offsets[[start, max(start, stop)]].tolist()
        return self._of(PackedMatrices(self.data[first:last], shapes.part(start, stop)))

    def __repr__(self) -> str:
        matrices = format_count(len(self), "matrix", "matrices")
        elements = format_count(self.data.size, "element")
        state = ", lazy" if isinstance(self.data, Tensor) else ""
        return f"<daskmap.Ragged of {matrices}, {elements}, dtype={self.dtype}{state}>"

    def compute(self, *, like: Any = None, **options: Unpack[Options]) -> "Ragged":
        """Return a Ragged of NumPy matrices, or of CuPy ones if `like` is a CuPy array.

        The `options` are as for `daskmap.compute`.

        Examples
        --------
        >>> lazy = dm.Ragged(dm.ones(5) * 2, [(1, 1), (1, 4)])
        >>> lazy.compute()[1]
        array([[2., 2., 2., 2.]])
        """
        if self._compute_eagerly and like is None and not options and _needs_no_plan(view_of(self.data)):
            return self._compute_eagerly()
        return compute_all([self], like, options)[0]

    def persist(
        self, *, used_in: Any = None, checkpoint: Location | None = None, **options: Unpack[Options]
    ) -> "Ragged":
        """Start computing, and return a Ragged whose matrices stay on the workers.

        `used_in`, `checkpoint` and the `options` are as for `daskmap.persist`.

        Examples
        --------
        >>> As = [np.ones((1, 1)), np.ones((2, 2))]
        >>> squares = dm.gemm_batch(As, As).persist()
        >>> dm.gemm_batch(squares, squares).compute()[1]
        array([[8., 8.],
               [8., 8.]])
        """
        return persist_all([self], computables_in(used_in), checkpoint, options)[0]


def _needs_no_plan(view: View) -> bool:
    """Return whether a result of arrays in this process would be made right here, with no setting to respect."""
    check_fits_the_client([view])
    return find_client([]) is None and not has_configured_options()


def _array_or_tensor(given: TensorLike, name: str) -> Any:
    """Return a NumPy or CuPy array for what is in this process's memory, and a Tensor for anything else."""
    if isinstance(given, Computable):
        return Tensor(view_of(given))
    source = source_for(given, name)
    return source.array if isinstance(source, ArraySource) else Tensor(View.of(source))


def matrices_of(given: BatchLike, name: str) -> Matrices:
    """Return an argument's matrices, uncopied. Unless all are arrays on one device, they come packed in a Tensor."""
    if isinstance(given, Ragged):
        return given._packed
    if hasattr(given, "shape") and given.dtype != object:
        if len(given.shape) != 3:
            raise ValueError(f"{name} has shape {given.shape}. Give a list of matrices, a Ragged, or three axes.")
        given = _array_or_tensor(given, name)
        if isinstance(given, Tensor) or given.flags.c_contiguous:
            elements = given.reshape(-1)
            table = np.tile(given.shape[1:], (len(given), 1))
            return PackedMatrices(elements, Shapes.of(table))
    elif not isinstance(given, Iterable) or isinstance(given, str | dict | set):
        raise TypeError(f"{name} must be a list of matrices or a Ragged, not {type(given).__name__}")
    return _matrices_in_sequence(tuple(given), name)


def _matrices_in_sequence(arrays: tuple[Any, ...], name: str) -> Matrices:
    """Return separate matrices as they are if they are arrays on one device, and else joined in a Tensor."""
    types = set(map(type, arrays))
    if types <= {np.ndarray}:
        return ListedMatrices.of(arrays, name)
    if len(types) > 1 or not on_gpu(arrays[0]):
        arrays = tuple(_array_or_tensor(each, f"{name}[{number}]") for number, each in enumerate(arrays))
    if Tensor not in map(type, arrays) and len(set(map(device_of, arrays))) == 1:
        return ListedMatrices.of(arrays, name)
    check_matrices(arrays, name)
    shapes = Shapes.of(np.array([each.shape for each in arrays]))
    joined = pack([view_of(each) for each in arrays])
    return PackedMatrices(Tensor(joined), shapes)


def flat_view(matrices: Matrices, name: str) -> View:
    """Return the expression of all the matrices' elements, end to end."""
    if isinstance(matrices, PackedMatrices):
        return view_of(matrices.data)
    shape = (matrices.shapes.size,)
    return View.of(ListSource(shape, numeric_dtype(matrices.dtype, name), None, matrices))
