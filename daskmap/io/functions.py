"""A user's function as a source."""

import pickle
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from daskmap.io.staging import assemble_on_gpu
from daskmap.kernels.apply import check_returned, name_of
from daskmap.kernels.arrays import on_gpu
from daskmap.kernels.transfer import to_device
from daskmap.program.box import Box, Slices, blocks, compose, grow_block, relative_slices, shape_of, slices_of, whole
from daskmap.program.op import Array
from daskmap.program.values import HOST_SLAB_BYTES, Origin, Source, Storage


@dataclass(frozen=True, eq=False, repr=False)
class FunctionSource(Source):
    """A tensor whose boxes a function makes, given their slices."""

    function: Callable[[Slices], Array]
    region: Box
    """The box that it stands for, in the function's coordinates. That is the whole, unless it has been cropped."""

    origin = Origin.WORKERS
    can_crop = True
    has_excerpts = True

    @property
    def identity(self) -> Hashable:
        return id(self.function), self.shape, self.dtype, self.region

    @property
    def storage(self) -> Storage:
        return Storage((1,) * len(self.shape), 0, copies=1, is_file=False)

    @property
    def client_bytes(self) -> int:
        return len(self.function.pickled) if isinstance(self.function, PickledFunction) else 0

    def snapshot(self) -> Source:
        return replace(self, function=PickledFunction.of(self.function))

    def crop(self, box: Box) -> Source:
        return replace(self, shape=shape_of(box), region=compose(self.region, box))

    def read(self, box: Box) -> Array:
        return self._make(compose(self.region, box), copy=True)

    def read_on_gpu(self, box: Box) -> Array:
        return assemble_on_gpu(box, self.dtype, self._read_slabs(box))

    def _read_slabs(self, box: Box) -> Iterator[tuple[Box, Array]]:
        """Yield parts of the box with their elements, each small enough for the host to hold."""
        shape = shape_of(box)
        slab = grow_block((1,) * len(box), shape, HOST_SLAB_BYTES // self.dtype.itemsize)
        for slices in map(slices_of, blocks(whole(shape), slab)):
            part = tuple(axis[each] for axis, each in zip(box, slices, strict=True))
            yield part, self._make(compose(self.region, part), copy=False)

    def _make(self, box: Box, copy: bool) -> Array:
        """Return the elements of a box in the function's coordinates."""
        if all(axis.step == 1 for axis in box):
            return self._call_function(box, copy)
        # The function is promised slices without steps. None of these spans more elements than the box has.
        tile = np.empty(shape_of(box), self.dtype)
        block_shape = tuple(len(axis) if axis.step > 1 else axis.stop for axis in box)
        for block in blocks(box, block_shape):
            span = tuple(range(axis[0], axis[-1] + 1) for axis in block)
            wanted = relative_slices(block, span)
            tile[relative_slices(block, box)] = to_device(self._call_function(span)[wanted], gpu=False)
        return tile

    def _call_function(self, box: Box, copy: bool = False) -> Array:
        """Return what the function makes of a box without steps, once its shape and dtype are checked."""
        slices = tuple(slice(axis.start, axis.stop) for axis in box)
        returned = self.function(slices)
        maker = f"from_function({name_of(self.function)}), given {slices},"
        array = returned if on_gpu(returned) else np.asarray(returned)
        return check_returned(array, shape_of(box), self.dtype, maker, copy)


@dataclass(frozen=True)
class PickledFunction:
    """A function as a worker would receive it now, with copies of the variables that it refers to."""

    name: str
    pickled: bytes

    @property
    def __name__(self) -> str:
        return self.name

    @classmethod
    def of(cls, function: Callable[..., Any]) -> "PickledFunction":
        import cloudpickle

        return cls(name_of(function), cloudpickle.dumps(function))

    def __call__(self, *arguments: Any) -> Any:
        return pickle.loads(self.pickled)(*arguments)
