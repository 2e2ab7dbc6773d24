"""Sources over users' arrays and functions."""

import pickle
from collections.abc import Callable, Hashable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from daskmap.kernels.apply import checked, name_of
from daskmap.kernels.arrays import address, moved, on_gpu, owner
from daskmap.kernels.gemm_batch.matrices import Listed, end_to_end
from daskmap.program.box import Box, Slices, blocks, grown, shape_of, slices_of, whole, within
from daskmap.program.op import Array, DType
from daskmap.program.values import Held, Origin, Source, Storage

_WORTH_COPYING = 1 << 20


def numeric_dtype(given: Any, what: str) -> DType:
    dtype = np.dtype(given)
    if dtype.kind not in "biufc":
        raise TypeError(f"{what} has dtype {dtype}; daskmap takes bool, integers, floats and complex numbers")
    return np.dtype(dtype.type)  # In the machine's byte order.


@dataclass(frozen=True, eq=False, repr=False)
class ArraySource(Source):
    """A reference to a NumPy or CuPy array, read afresh at each run."""

    array: Array

    origin = Origin.CLIENT

    @property
    def identity(self) -> Hashable:
        return address(self.array), self.shape, self.array.strides, self.array.dtype

    @property
    def is_on_gpu(self) -> bool:
        return on_gpu(self.array)

    @property
    def client_bytes(self) -> int:
        return owner(self.array)[1]

    def snapshot(self) -> Source:
        return replace(self, array=self.array.copy()) if self.nbytes <= _WORTH_COPYING else self

    def stamp(self) -> Hashable:
        # Reading in the order of memory is several times faster.
        is_reversed = self.array.flags.f_contiguous
        return digest(replace(self, shape=self.shape[::-1], array=self.array.T) if is_reversed else self)

    def cropped(self, box: Box) -> Source:
        return replace(self, shape=shape_of(box), array=self.array[slices_of(box)])

    def read(self, box: Box) -> Array:
        return self.array[(*slices_of(box), ...)].astype(self.dtype, copy=False)


@dataclass(frozen=True, eq=False, repr=False)
class ListSource(Source):
    """References to NumPy or CuPy matrices, read as if they lay end to end."""

    matrices: Listed

    origin = Origin.CLIENT

    @property
    def identity(self) -> Hashable:
        return tuple(map(id, self.matrices.arrays))

    @property
    def is_on_gpu(self) -> bool:
        return self.matrices.device is not None

    @property
    def client_bytes(self) -> int:
        return self.nbytes

    def snapshot(self) -> Source:
        is_small = self.nbytes <= _WORTH_COPYING
        return ArraySource(self.shape, self.dtype, self.name, self.read(whole(self.shape))) if is_small else self

    def stamp(self) -> Hashable:
        return digest(self)

    def read(self, box: Box) -> Array:
        (axis,), offsets = box, self.matrices.shapes.offsets
        if not axis:
            return np.empty(0, self.dtype)
        first, last = (np.searchsorted(offsets, [axis[0], axis[-1]], "right") - 1).tolist()
        arrays = list(self.matrices.arrays[first : last + 1])
        arrays[-1] = arrays[-1][: (axis[-1] - int(offsets[last])) // arrays[-1].shape[1] + 1]
        top, start = divmod(axis[0] - int(offsets[first]), arrays[0].shape[1])
        arrays[0] = arrays[0][top:]
        return end_to_end(tuple(arrays), self.dtype)[start :: axis.step][: len(axis)]


@dataclass(frozen=True, eq=False, repr=False)
class PrivateSource(Held):
    """A Zarr array or an HDF5 dataset that only this process can read, such as one in its memory."""

    def stamp(self) -> Hashable:
        return digest(self)


@dataclass(frozen=True, eq=False, repr=False)
class FunctionSource(Source):
    function: Callable[[Slices], Array]
    offsets: tuple[int, ...]

    origin = Origin.WORKERS

    @property
    def identity(self) -> Hashable:
        return id(self.function), self.shape, self.dtype, self.offsets

    @property
    def storage(self) -> Storage:
        return Storage((1,) * len(self.shape), 0, copies=1, is_file=False)

    @property
    def client_bytes(self) -> int:
        return len(self.function.pickled) if isinstance(self.function, Frozen) else 0

    def snapshot(self) -> Source:
        return replace(self, function=Frozen.of(self.function))

    def cropped(self, box: Box) -> Source:
        offsets = tuple(offset + axis.start for offset, axis in zip(self.offsets, box, strict=True))
        return replace(self, shape=shape_of(box), offsets=offsets)

    def read(self, box: Box) -> Array:
        if all(axis.step == 1 for axis in box):
            return self._made(box)
        # The function is promised slices without steps. None of these spans more elements than the box has.
        tile = np.empty(shape_of(box), self.dtype)
        for block in blocks(box, tuple(len(a) if a.step > 1 else n for a, n in zip(box, self.shape, strict=True))):
            span = tuple(range(axis[0], axis[-1] + 1) for axis in block)
            tile[within(block, box)] = moved(self._made(span)[within(block, span)], gpu=False)
        return tile

    def _made(self, box: Box) -> Array:
        slices = tuple(slice(at + axis.start, at + axis.stop) for at, axis in zip(self.offsets, box, strict=True))
        made = self.function(slices)
        maker = f"from_function({name_of(self.function)}), given {slices},"
        return checked(made if on_gpu(made) else np.asarray(made), shape_of(box), self.dtype, maker)


@dataclass(frozen=True)
class Frozen:
    """A function as a worker would receive it now, with copies of the variables that it refers to."""

    name: str
    pickled: bytes

    @property
    def __name__(self) -> str:
        return self.name

    @classmethod
    def of(cls, function: Callable[..., Any]) -> "Frozen":
        import cloudpickle

        return cls(name_of(function), cloudpickle.dumps(function))

    def __call__(self, *arguments: Any) -> Any:
        return pickle.loads(self.pickled)(*arguments)


def digest(source: Source) -> int:
    import xxhash

    hasher = xxhash.xxh3_128()
    for block in blocks(whole(source.shape), grown((1,) * len(source.shape), source.shape, 1 << 19)):
        hasher.update(np.ascontiguousarray(moved(source.read(block), gpu=False)).view(np.uint8).data)
    return hasher.intdigest()
