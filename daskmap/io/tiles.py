"""Tensors that a run left in tiles, and their joining into one array."""

import uuid
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from daskmap.kernels.arrays import gpu_count, namespace
from daskmap.kernels.assembly import Assembly, Part, Piece
from daskmap.kernels.transfer import to_device
from daskmap.program.box import Box, relative_slices, shape_of
from daskmap.program.layout import Layout
from daskmap.program.op import Array, DType
from daskmap.program.values import Origin, Source
from daskmap.topology import Topology


@dataclass(frozen=True, slots=True)
class TileHandles:
    """The tiles of a persisted tensor, and where they lie."""

    layout: Layout
    handles: tuple[tuple[Any, ...], ...]
    """An array or a future for each holder of each tile."""


@dataclass(frozen=True, eq=False, repr=False)
class Persisted(Source):
    """A result that a run left on the devices. Each backend has a subclass."""

    gpu: bool

    origin = Origin.CLIENT

    @property
    def is_on_gpu(self) -> bool:
        return self.gpu

    def __str__(self) -> str:
        return f"a persisted tensor of shape {self.shape}"

    def wait_for_tiles(self) -> TileHandles:
        """Wait until the tiles are there, and return them."""
        raise NotImplementedError

    def placement(self) -> tuple[Layout, Topology] | None:
        """Return where the tiles were planned to lie, if that is known without waiting."""
        return None

    def abandon(self) -> None:
        """Stop making the tiles, if they can be made later."""

    def to_dask(self) -> Any:
        """Return a dask.array whose chunks are the tiles."""
        import dask.array as da

        tiling = self.wait_for_tiles()
        if not tiling.handles:
            return da.empty(self.shape, dtype=self.dtype)
        name = f"tiles-{uuid.uuid4().hex}"
        chunks = tuple(tuple(np.diff(cuts).tolist()) for cuts in tiling.layout.cuts)
        keys = ((name, *position) for position in np.ndindex(*map(len, chunks)))
        graph = {key: copies[0] for key, copies in zip(keys, tiling.handles, strict=True)}
        # Without a GPU, this process could neither describe CuPy chunks nor receive them.
        gpu = self.gpu and gpu_count() > 0
        meta = namespace(gpu).empty((0,) * len(self.shape), self.dtype)
        array = da.Array(graph, name, chunks, meta=meta)
        if gpu == self.gpu:
            return array
        return array.map_blocks(to_device, gpu=False, meta=array._meta)


def join_tiles(layout: Layout, tiles: Sequence[Array], box: Box, dtype: DType, gpu: bool) -> Array:
    """Return one box of a tiled tensor. It may be a view of a tile."""
    shape = shape_of(box)
    parts = []
    for tile, overlap in layout.pieces(box):
        piece = Piece(tile, relative_slices(overlap, layout.tile(tile)))
        parts.append(Part((piece,), shape=shape, within=relative_slices(overlap, box)))
    return Assembly(shape, dtype, tuple(parts))(tiles, gpu)
