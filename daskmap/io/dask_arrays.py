"""A dask.array as a source. Unless it is persisted, each box is computed by the task that needs it."""

import itertools
import math
import weakref
from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Any

from daskmap.kernels.apply import check_returned
from daskmap.kernels.arrays import namespace, on_gpu
from daskmap.kernels.transfer import to_device
from daskmap.kernels.transpose import copy
from daskmap.program.box import Box, Shape, Slices, shape_of, within
from daskmap.program.layout import Layout
from daskmap.program.op import Array, DType
from daskmap.program.values import Origin, Source, Storage

_NARROW = 4
"""A task that several others read is repeated for each box if it stems from at most this many first tasks."""
_NEIGHBOURS = 9
"""A chunk may be made from this many repeated ones, as under `map_overlap` in two dimensions."""
_MOST_READERS = 16


@dataclass(frozen=True, slots=True)
class BoxGraph:
    """The tasks that make one box. Its inputs are the values of the `outside` keys."""

    tasks: dict[Hashable, Any]
    outside: tuple[Hashable, ...]
    pieces: tuple[tuple[Any, Shape, Slices, Slices], ...]
    """Each chunk's key and shape, the part of it that is wanted, and where that goes."""
    shape: Shape
    dtype: DType

    def __call__(self, inputs: Sequence[Any], gpu: bool) -> Array:
        from dask.local import get_sync
        from dask.task_spec import DataNode, Task, TaskRef

        tile = namespace(gpu).empty(self.shape, self.dtype)

        def put(key: Any, shape: Shape, part: Slices, place: Slices, chunk: Array) -> None:
            chunk = check_returned(to_device(chunk, gpu), shape, self.dtype, f"the dask.array's task {key}", copy=False)
            copy(chunk[(*part, ...)], tile[(*place, ...)])

        given = {key: DataNode(key, value) for key, value in zip(self.outside, inputs, strict=True)}
        puts = {
            ("daskmap-put", n): Task(("daskmap-put", n), partial(put, *piece), TaskRef(piece[0]))
            for n, piece in enumerate(self.pieces)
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

    origin = Origin.WORKERS

    @property
    def identity(self) -> Hashable:
        return self.array.name

    @cached_property
    def storage(self) -> Storage:
        """A chunk's task makes those of the arrays behind it, which may be larger."""
        chunks = tuple(max(int(length), 1) for length in self.array.chunksize)
        workspace = Storage.chunked(chunks, self.dtype).workspace
        if self.keys and self.keys[0] not in self.outside:
            notes = (layer.collection_annotations or {} for layer in self.array.dask.layers.values())
            sizes = (math.prod(each["chunksize"]) * each["dtype"].itemsize for each in notes if "chunksize" in each)
            workspace = max([workspace, *(3 * int(size) for size in sizes if math.isfinite(size))])
            workspace += max((source.storage.workspace for source in self.files if source.storage), default=0)
        return Storage(chunks, workspace, copies=int(bool(self.outside)), is_file=False)

    @property
    def is_on_gpu(self) -> bool:
        return on_gpu(self.array._meta)

    @property
    def client_bytes(self) -> int:
        return sum(value.nbytes for value in self._literals() if hasattr(value, "strides"))

    def stamp(self) -> Hashable:
        return self.array.name, *(source.stamp() for source in self.files)

    @cached_property
    def files(self) -> list[Source]:
        """The Zarr arrays and HDF5 datasets that its graph holds. What its functions read cannot be seen."""
        return [source for value in self._literals() if (source := self.file_source(value, None))]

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
        """Keys that no box computes for itself: futures, and work that many chunks share, as in a shuffle."""
        from dask.core import toposort
        from dask.task_spec import DataNode, Task

        graph: Any = self.graph
        readers = Counter(each for node in graph.values() for each in node.dependencies) + Counter(self.keys)
        outside = {key for key in readers if key not in graph}
        stems: dict[Hashable, int] = {}
        repeated: set[Hashable] = set()
        for key in toposort(graph, {key: node.dependencies & graph.keys() for key, node in graph.items()}):
            node = graph[key]
            count = sum(stems.get(each, 0) for each in node.dependencies) or not isinstance(node, DataNode)
            # A shuffle's barrier is a Task of a kind of its own, and its readers run where the shuffle says.
            follows_shuffle = any(type(graph.get(each)).__mro__[1] is Task for each in node.dependencies)
            is_shared, follows_repeats = readers[key] > 1 and count > 0, not repeated.isdisjoint(node.dependencies)
            is_widely_shared = is_shared and (count > _NARROW or readers[key] >= min(_MOST_READERS + 1, len(self.keys)))
            if follows_shuffle or is_widely_shared or (follows_repeats and count > _NEIGHBOURS):
                outside.add(key)
            else:
                stems[key] = count
                repeated.update([key] * (is_shared or follows_repeats))
        return frozenset(outside)

    def box_graph(self, box: Box) -> BoxGraph:
        layout = self.layout
        pieces = tuple(
            (self.keys[tile], shape_of(layout.tile(tile)), within(piece, layout.tile(tile)), within(piece, box))
            for tile, piece in layout.pieces(box)
        )
        tasks: dict[Hashable, Any] = {}
        outside: dict[Hashable, None] = {}
        stack = [key for key, *_ in pieces]
        while stack:
            if (key := stack.pop()) in self.outside:
                outside[key] = None
            elif key not in tasks:
                tasks[key] = self.graph[key]
                stack += tasks[key].dependencies
        return BoxGraph(tasks, tuple(outside), pieces, shape_of(box), self.dtype)
