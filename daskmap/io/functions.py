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
from daskmap.program.box import Box, Slices, blocks, grow_block, shape_of, slices_of, whole, within
from daskmap.program.op import Array
from daskmap.program.values import HOST_SLAB_BYTES, Origin, Source, Storage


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
        return len(self.function.pickled) if isinstance(self.function, Pickled) else 0

    def snapshot(self) -> Source:
        return replace(self, function=Pickled.of(self.function))

    def cropped(self, box: Box) -> Source:
        offsets = tuple(offset + axis.start for offset, axis in zip(self.offsets, box, strict=True))
        return replace(self, shape=shape_of(box), offsets=offsets)

    def read(self, box: Box) -> Array:
        if all(axis.step == 1 for axis in box):
            return self._made(box, copy=True)
        # The function is promised slices without steps. None of these spans more elements than the box has.
        tile = np.empty(shape_of(box), self.dtype)
        for block in blocks(box, tuple(len(a) if a.step > 1 else n for a, n in zip(box, self.shape, strict=True))):
            span = tuple(range(axis[0], axis[-1] + 1) for axis in block)
            tile[within(block, box)] = to_device(self._made(span)[within(block, span)], gpu=False)
        return tile

    def read_on_gpu(self, box: Box) -> Array:
        return assemble_on_gpu(box, self.dtype, self._slabs(box))

    def _slabs(self, box: Box) -> Iterator[tuple[Box, Array]]:
        shape = shape_of(box)
        slab = grow_block((1,) * len(box), shape, HOST_SLAB_BYTES // self.dtype.itemsize)
        for slices in map(slices_of, blocks(whole(shape), slab)):
            part = tuple(axis[each] for axis, each in zip(box, slices, strict=True))
            yield part, self._made(part) if all(axis.step == 1 for axis in part) else self.read(part)

    def _uncropped(self, box: Box) -> Box:
        """As the function counts."""
        return tuple(range(at + a.start, at + a.stop, a.step) for at, a in zip(self.offsets, box, strict=True))

    def _made(self, box: Box, copy: bool = False) -> Array:
        slices = tuple(slice(axis.start, axis.stop) for axis in self._uncropped(box))
        made = self.function(slices)
        maker = f"from_function({name_of(self.function)}), given {slices},"
        return check_returned(made if on_gpu(made) else np.asarray(made), shape_of(box), self.dtype, maker, copy)


@dataclass(frozen=True)
class Pickled:
    """A function as a worker would receive it now, with copies of the variables that it refers to."""

    name: str
    pickled: bytes

    @property
    def __name__(self) -> str:
        return self.name

    @classmethod
    def of(cls, function: Callable[..., Any]) -> "Pickled":
        import cloudpickle

        return cls(name_of(function), cloudpickle.dumps(function))

    def __call__(self, *arguments: Any) -> Any:
        return pickle.loads(self.pickled)(*arguments)
