"""A dask.array as a source. Unless it is persisted, each box is computed by the task that needs it."""

import itertools
import math
import weakref
from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Any

from daskmap.kernels.arrays import moved, namespace
from daskmap.program.box import Box, Layout, Shape, Slices, shape_of, within
from daskmap.program.op import Array, DType
from daskmap.program.values import Origin, Source, Storage

_NARROW = 4
"""A task that several others read is repeated for each box if it stems from at most this many first tasks."""


@dataclass(frozen=True, slots=True)
class BoxGraph:
    """The tasks that make one box. Its inputs are the values of the `outside` keys."""

    tasks: dict[Hashable, Any]
    outside: tuple[Hashable, ...]
    pieces: tuple[tuple[Any, Slices, Slices], ...]
    """Each chunk's key, the part of it that is wanted, and where that goes."""
    shape: Shape
    dtype: DType

    def __call__(self, inputs: Sequence[Any], gpu: bool) -> Array:
        from dask.local import get_sync
        from dask.task_spec import DataNode, Task, TaskRef

        tile = namespace(gpu).empty(self.shape, self.dtype)

        def put(part: Slices, place: Slices, chunk: Array) -> None:
            tile[place] = moved(moved(chunk, gpu)[(*part, ...)], gpu)

        given = {key: DataNode(key, value) for key, value in zip(self.outside, inputs, strict=True)}
        puts = {
            ("daskmap-put", n): Task(("daskmap-put", n), partial(put, part, place), TaskRef(key))
            for n, (key, part, place) in enumerate(self.pieces)
        }
        get_sync(self.tasks | given | puts, list(puts))
        # Dask's scheduler may leave `put` in a cycle, which would keep the tile alive until a collection.
        made, tile = tile, None
        return made


@dataclass(frozen=True, eq=False, repr=False)
class DaskSource(Source):
    """If it is persisted on the cluster, the runtime finds its chunks and treats them as tiles."""

    array: Any
    original: weakref.ref[Any]
    """The user's own object."""
    file_source: Callable[[Any, None], Source | None] = field(repr=False)

    @classmethod
    def of(cls, array: Any, dtype: DType, name: str | None, file_source: Callable[..., Source | None]) -> "DaskSource":
        # A dask.array can be assigned to in place; copy() only takes the graph as it stands now.
        return cls(tuple(map(int, array.shape)), dtype, name, array.copy(), weakref.ref(array), file_source)

    @property
    def origin(self) -> Origin:
        return Origin.WORKERS

    @property
    def identity(self) -> Hashable:
        return self.array.name

    @property
    def storage(self) -> Storage:
        chunks = tuple(max(int(length), 1) for length in self.array.chunksize)
        workspace = Storage.chunked(chunks, self.dtype).workspace
        return Storage(chunks, workspace, copies=int(bool(self.outside)), is_file=False)

    @property
    def client_bytes(self) -> int:
        return sum(value.nbytes for value in self._literals() if hasattr(value, "strides"))

    def stamp(self) -> Hashable:
        """Of the Zarr arrays and HDF5 datasets that its graph holds. What its functions read cannot be seen."""
        files = (self.file_source(value, None) for value in self._literals())
        return self.array.name, *(source.stamp() for source in files if source)

    def _literals(self) -> list[Any]:
        layers = (layer for layer in self.array.dask.layers.values() if layer.is_materialized())
        return [getattr(node, "value", node) for layer in layers for node in layer.values()]

    @cached_property
    def layout(self) -> Layout:
        """Its non-empty chunks as tiles, all on device 0."""
        cuts = tuple(
            tuple(dict.fromkeys(map(int, itertools.accumulate(axis, initial=0)))) for axis in self.array.chunks
        )
        return Layout(cuts, ((0,),) * math.prod(len(axis) - 1 for axis in cuts), tuple(range(len(cuts))))

    @cached_property
    def keys(self) -> list[Hashable]:
        """Of those chunks."""
        places = ([n for n, length in enumerate(axis) if length] for axis in self.array.chunks)
        return [(self.array.name, *place) for place in itertools.product(*places)]

    @cached_property
    def graph(self) -> dict[Hashable, Any]:
        """Optimised, and without the keys of futures."""
        from dask._task_spec import convert_legacy_graph

        array = self.array
        return dict(convert_legacy_graph(dict(array.__dask_optimize__(array.dask, array.__dask_keys__()))))

    @cached_property
    def outside(self) -> frozenset[Hashable]:
        """Keys that no box computes for itself: futures, shared results of many chunks, and a shuffle's."""
        from dask.core import toposort
        from dask.task_spec import DataNode, Task

        graph: Any = self.graph
        readers = Counter(each for node in graph.values() for each in node.dependencies) + Counter(self.keys)
        outside = {key for key in readers if key not in graph}
        stems: dict[Hashable, int] = {}
        for key in toposort(graph, {key: node.dependencies & graph.keys() for key, node in graph.items()}):
            node = graph[key]
            count = sum(stems.get(each, 0) for each in node.dependencies) or not isinstance(node, DataNode)
            # A shuffle's barrier is a Task of a kind of its own, and its readers run where the shuffle says.
            follows_shuffle = any(type(graph.get(each)).__mro__[1] is Task for each in node.dependencies)
            if follows_shuffle or (count > _NARROW and readers[key] > 1):
                outside.add(key)
            else:
                stems[key] = count
        return frozenset(outside)

    def box_graph(self, box: Box) -> BoxGraph:
        layout = self.layout
        pieces = tuple(
            (self.keys[tile], within(piece, layout.tile(tile)), within(piece, box))
            for tile, piece in layout.pieces(box)
        )
        tasks: dict[Hashable, Any] = {}
        outside: dict[Hashable, None] = {}
        stack = [key for key, _, _ in pieces]
        while stack:
            if (key := stack.pop()) in self.outside:
                outside[key] = None
            elif key not in tasks:
                tasks[key] = self.graph[key]
                stack += tasks[key].dependencies
        return BoxGraph(tasks, tuple(outside), pieces, shape_of(box), self.dtype)
