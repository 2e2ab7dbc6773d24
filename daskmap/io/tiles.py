"""Tensors that a run left in tiles, and their joining into one array."""

import uuid
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from daskmap.kernels.arrays import gpu_count, namespace
from daskmap.kernels.assembly import Assembly, Part, Piece
from daskmap.kernels.transfer import to_device
from daskmap.program.box import Box, shape_of, within
from daskmap.program.layout import Layout
from daskmap.program.op import Array, DType
from daskmap.program.values import Origin, Source
from daskmap.topology import Topology


@dataclass(frozen=True, slots=True)
class TileHandles:
    layout: Layout
    handles: tuple[tuple[Any, ...], ...]
    """An array or a future for each holder of each tile."""


@dataclass(frozen=True, eq=False, repr=False)
class Persisted(Source):
    gpu: bool

    origin = Origin.CLIENT

    @property
    def is_on_gpu(self) -> bool:
        return self.gpu

    def __str__(self) -> str:
        return f"a persisted tensor of shape {self.shape}"

    def tiling(self) -> TileHandles:
        """Waits until the tiles are there."""
        raise NotImplementedError

    def placement(self) -> tuple[Layout, Topology] | None:
        """Where the tiles were planned to lie, if that is known without waiting."""
        return None

    def abandon(self) -> None:
        """Stop making the tiles, if they can be made later."""

    def to_dask(self) -> Any:
        import dask.array as da

        if not (tiling := self.tiling()).handles:
            return da.empty(self.shape, dtype=self.dtype)
        name = f"tiles-{uuid.uuid4().hex}"
        chunks = tuple(tuple(np.diff(cuts).tolist()) for cuts in tiling.layout.cuts)
        places = np.ndindex(*map(len, chunks))
        graph = {(name, *place): copies[0] for place, copies in zip(places, tiling.handles, strict=True)}
        # Without a GPU, this process could neither describe CuPy chunks nor receive them.
        gpu = self.gpu and gpu_count() > 0
        array = da.Array(graph, name, chunks, meta=namespace(gpu).empty((0,) * len(self.shape), self.dtype))
        return array if gpu == self.gpu else array.map_blocks(to_device, gpu=False, meta=array._meta)


def join_tiles(layout: Layout, tiles: Sequence[Array], box: Box, dtype: DType, gpu: bool) -> Array:
    """One box of a tiled tensor. It may be a view of a tile."""
    parts = tuple(
        Part((Piece(tile, within(piece, layout.tile(tile))),), (), shape_of(box), within(piece, box))
        for tile, piece in layout.pieces(box)
    )
    return Assembly(shape_of(box), dtype, parts)(tiles, gpu)
