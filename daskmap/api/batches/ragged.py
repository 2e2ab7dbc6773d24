"""Matrices of unequal shapes, packed in one array."""

import operator
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Self, Unpack

import numpy as np
from numpy.typing import ArrayLike, NDArray

from daskmap.api.arguments import Location
from daskmap.api.computable import Computable, Unflatten, compute_all, persist_all
from daskmap.api.driver import check_fits_the_client
from daskmap.api.options import Options
from daskmap.api.tensor import Tensor, TensorLike, computables_in, view_of, wrap_result
from daskmap.formatting import format_count
from daskmap.io.opening import source_for
from daskmap.io.sources import ArraySource, ListSource
from daskmap.kernels.arrays import device_of, on_gpu
from daskmap.kernels.checks import numeric_dtype
from daskmap.kernels.gemm_batch.matrices import Listed, Matrices, Packed, check_matrices
from daskmap.kernels.gemm_batch.shapes import Shapes
from daskmap.ops.joining import end_to_end
from daskmap.program.op import DType
from daskmap.program.values import View
from daskmap.runtime.select import find_client

BatchLike = Any
"""A Ragged, a sequence of matrices, or an array of three axes."""


class Ragged(Computable, Sequence[Any]):
    """A sequence of matrices that lie end to end in one flat array or Tensor, each in row-major order."""

    _eagerly: Callable[[], "Ragged"] | None = None
    """Gives the values without a plan, which for small matrices would take longer than they do."""

    def __init__(self, data: TensorLike, shapes: ArrayLike) -> None:
        """`shapes` has the rows and columns of each matrix. `data` is not copied."""
        table = np.asarray(shapes)
        if len(table.shape) and not len(table):
            table = np.empty((0, 2), np.int64)
        if table.shape[1:] != (2,) or table.dtype.kind not in "iu":
            raise ValueError(f"shapes must be pairs of integers, not an array of shape {table.shape} of {table.dtype}")
        if (is_negative := (table < 0).any(axis=1)).any():
            raise ValueError(f"shapes[{is_negative.argmax()}] has a negative extent")
        self._packed = Packed(_array_or_tensor(data, "data"), Shapes.of(table))
        if self.data.shape != (self._packed.shapes.size,):
            raise ValueError(
                f"data has shape {self.data.shape}, but these {len(self)} matrices need ({self._packed.shapes.size},)"
            )

    @classmethod
    def pack(cls, matrices: BatchLike) -> "Ragged":
        """A copy of these matrices. It is lazy unless they are all NumPy arrays, or all on one GPU."""
        found = matrices_of(matrices, "matrices")
        packed = found.packed(found.dtype) if isinstance(found, Listed) else found
        is_shared = packed is found and not isinstance(packed.data, Tensor)
        return cls._of(Packed(packed.data.copy(), packed.shapes) if is_shared else packed)

    @classmethod
    def _of(cls, packed: Packed) -> Self:
        ragged = cls.__new__(cls)
        ragged._packed = packed
        return ragged

    def __reduce__(self) -> tuple[Any, ...]:
        """`_eagerly` holds addresses, which are not those of a copy."""
        return self._of, (self._packed,)

    def _flatten(self) -> tuple[View, Unflatten]:
        return view_of(self.data), self._unflatten

    def _unflatten(self, elements: Any) -> Self:
        return self._of(Packed(wrap_result(elements), self._packed.shapes))

    @property
    def data(self) -> Any:
        return self._packed.data

    @property
    def shapes(self) -> NDArray[np.int64]:
        return self._packed.shapes.table

    @property
    def dtype(self) -> DType:
        return self._packed.dtype

    def __len__(self) -> int:
        return len(self._packed.shapes)

    def __getitem__(self, key: Any) -> Any:
        """A matrix or, for a slice, a Ragged. Either is a view of `data`."""
        shapes = self._packed.shapes
        if not isinstance(key, slice):
            if not -len(self) <= (number := operator.index(key)) < len(self):
                raise IndexError(f"there is no matrix {number} among {len(self)}")
            return self._packed[number % len(self)]
        start, stop, step = key.indices(len(self))
        if step != 1:
            raise IndexError("a slice of a Ragged cannot have a step. Pack the matrices that you want anew.")
        first, last = shapes.offsets[[start, max(start, stop)]].tolist()
        return self._of(Packed(self.data[first:last], shapes.part(start, stop)))

    def __repr__(self) -> str:
        state = ", lazy" * isinstance(self.data, Tensor)
        sizes = f"{format_count(len(self), 'matrix', 'matrices')}, {format_count(self.data.size, 'element')}"
        return f"<daskmap.Ragged of {sizes}, dtype={self.dtype}{state}>"

    def compute(self, *, like: Any = None, **options: Unpack[Options]) -> "Ragged":
        """A Ragged of NumPy matrices; of CuPy ones if `like` is a CuPy array."""
        if self._eagerly and like is None and not options and _needs_no_plan(view_of(self.data)):
            return self._eagerly()
        return compute_all([self], like, options)[0]

    def persist(
        self, *, used_in: Any = None, checkpoint: Location | None = None, **options: Unpack[Options]
    ) -> "Ragged":
        """See `daskmap.persist`."""
        return persist_all([self], computables_in(used_in), checkpoint, options)[0]


def _needs_no_plan(view: View) -> bool:
    """Return whether a result of arrays in this process would be made right here, with no setting to respect."""
    import dask.config

    check_fits_the_client([view])
    return find_client([]) is None and not dask.config.get("daskmap", None)


def _array_or_tensor(given: TensorLike, name: str) -> Any:
    if isinstance(given, Computable):
        return Tensor(view_of(given))
    source = source_for(given, name)
    return source.array if isinstance(source, ArraySource) else Tensor(View.of(source))


def matrices_of(given: BatchLike, name: str) -> Matrices:
    """Nothing is copied. Unless all are arrays on one device, they come packed in a Tensor."""
    if isinstance(given, Ragged):
        return given._packed
    if hasattr(given, "shape") and given.dtype != object:
        if len(given.shape) != 3:
            raise ValueError(f"{name} has shape {given.shape}. Give a list of matrices, a Ragged, or three axes.")
        given = _array_or_tensor(given, name)
        if isinstance(given, Tensor) or given.flags.c_contiguous:
            return Packed(given.reshape(-1), Shapes.of(np.tile(given.shape[1:], (len(given), 1))))
    elif not isinstance(given, Iterable) or isinstance(given, str | dict | set):
        raise TypeError(f"{name} must be a list of matrices or a Ragged, not {type(given).__name__}")
    arrays = tuple(given)
    if (types := set(map(type, arrays))) <= {np.ndarray}:
        return Listed.of(arrays, name)
    if len(types) > 1 or not on_gpu(arrays[0]):
        arrays = tuple(_array_or_tensor(each, f"{name}[{n}]") for n, each in enumerate(arrays))
    if Tensor not in map(type, arrays) and len(set(map(device_of, arrays))) == 1:
        return Listed.of(arrays, name)
    check_matrices(arrays, name)
    shapes = Shapes.of(np.array([each.shape for each in arrays]))
    return Packed(Tensor(end_to_end([view_of(each) for each in arrays])), shapes)


def flat_view(matrices: Matrices, name: str) -> View:
    if isinstance(matrices, Packed):
        return view_of(matrices.data)
    return View.of(ListSource((matrices.shapes.size,), numeric_dtype(matrices.dtype, name), None, matrices))
