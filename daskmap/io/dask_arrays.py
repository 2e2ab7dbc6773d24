"""A dask.array as a source. Unless it is persisted, each box is computed by the task that needs it.

Work that a few chunks share is repeated, so a task must give the same values each time. Work that many share is left to
Dask. The plan allows for three times the largest chunk in the graph.
"""

import itertools
import math
import weakref
from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any

from daskmap.kernels.apply import check_returned
from daskmap.kernels.arrays import namespace, on_gpu
from daskmap.kernels.transfer import to_device
from daskmap.kernels.transpose import copy
from daskmap.program.box import Box, Shape, Slices, relative_slices, shape_of, slices_of
from daskmap.program.layout import Layout
from daskmap.program.op import Array, DType
from daskmap.program.values import Origin, Source, Storage

_MAX_ROOTS_IF_SHARED = 4
"""A task that several others read is repeated for each box if it stems from at most this many root tasks."""
_MAX_READERS = 16
"""A task with more readers than this is never repeated."""
_MAX_NEIGHBOURS = 9
"""A chunk may be made from this many repeated ones, as under `map_overlap` in two dimensions."""

FileSourceFinder = Callable[[Any, None], Source | None]
"""Returns the source for a Zarr array or an HDF5 dataset, and None for any other value."""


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
            maker = f"the dask.array's task {key}"
            chunk = check_returned(to_device(chunk, gpu), shape, self.dtype, maker, copy=False)
            copy(chunk[(*part, ...)], tile[(*place, ...)])

        given = {key: DataNode(key, value) for key, value in zip(self.outside, inputs, strict=True)}
        puts = {}
        for number, piece in enumerate(self.pieces):
            put_key = ("daskmap-put", number)
            puts[put_key] = Task(put_key, partial(put, *piece), TaskRef(piece[0]))
        get_sync(self.tasks | given | puts, list(puts))
        # Dask's scheduler may leave `put` in a cycle, which would keep the tile alive until a collection.
        finished = tile
        tile = None
        return finished


@dataclass(frozen=True, eq=False, repr=False)
class DaskSource(Source):
    """A dask.array. If it is persisted on the cluster, the runtime finds its chunks and treats them as tiles."""

    array: Any
    original: weakref.ref[Any]
    """The user's own object, of which `array` is a copy."""
    find_file_source: FileSourceFinder = field(repr=False)
    cropped_from: tuple[Source, Box] | None = None
    """The source and the box of which it is a crop. The user holds that source's array, and not this slice of it."""

    origin = Origin.WORKERS
    can_crop = True

    @classmethod
    def of(cls, array: Any, dtype: DType, name: str | None, find_file_source: FileSourceFinder) -> "DaskSource":
        shape = tuple(map(int, array.shape))
        # A dask.array can be assigned to in place; copy() only takes the graph as it stands now.
        return cls(shape, dtype, name, array.copy(), weakref.ref(array), find_file_source)

    @property
    def identity(self) -> Hashable:
        return self.array.name

    @cached_property
    def storage(self) -> Storage:
        chunks = tuple(max(int(length), 1) for length in self.array.chunksize)
        workspace = Storage.chunked(chunks, self.dtype).workspace
        if self.keys and self.keys[0] not in self.outside:
            # A chunk's task also makes the chunks of the arrays behind it, which may be larger.
            workspace = max(workspace, 3 * self._largest_chunk_bytes())
            file_workspaces = (source.storage.workspace for source in self.files if source.storage)
            workspace += max(file_workspaces, default=0)
        return Storage(chunks, workspace, copies=1 if self.outside else 0, is_file=False)

    def _largest_chunk_bytes(self) -> int:
        """Return the size of the largest chunk in any layer of the graph, as far as Dask knows it."""
        largest = 0
        for layer in self.array.dask.layers.values():
            annotations = layer.collection_annotations or {}
            if "chunksize" in annotations:
                nbytes = math.prod(annotations["chunksize"]) * annotations["dtype"].itemsize
                if math.isfinite(nbytes):
                    largest = max(largest, int(nbytes))
        return largest

    @property
    def is_on_gpu(self) -> bool:
        return on_gpu(self.array._meta)

    @property
    def client_bytes(self) -> int:
        return sum(value.nbytes for value in self._literals() if hasattr(value, "strides"))

    def stamp(self) -> Hashable:
        return self.array.name, *(source.stamp() for source in self.files)

    def crop(self, box: Box) -> Source:
        array = self.array[slices_of(box)]
        return replace(self, shape=shape_of(box), array=array, original=weakref.ref(array), cropped_from=(self, box))

    @cached_property
    def files(self) -> list[Source]:
        """The Zarr arrays and HDF5 datasets that its graph holds. What its functions read cannot be seen."""
        sources = (self.find_file_source(value, None) for value in self._literals())
        return [source for source in sources if source]

    def _literals(self) -> list[Any]:
        """Return the entries of the graph's materialised layers, among which is any data that it holds."""
        layers = (layer for layer in self.array.dask.layers.values() if layer.is_materialized())
        return [getattr(node, "value", node) for layer in layers for node in layer.values()]

    @cached_property
    def layout(self) -> Layout:
        """Its non-empty chunks as tiles, all on device 0."""
        cuts = tuple(map(_distinct_cuts, self.array.chunks))
        tile_count = math.prod(len(axis) - 1 for axis in cuts)
        return Layout(cuts, holders=((0,),) * tile_count, order=tuple(range(len(cuts))))

    @cached_property
    def keys(self) -> list[Hashable]:
        """The keys of its non-empty chunks, in the order of the layout's tiles."""
        positions = ([n for n, length in enumerate(axis) if length] for axis in self.array.chunks)
        return [(self.array.name, *position) for position in itertools.product(*positions)]

    @cached_property
    def graph(self) -> dict[Hashable, Any]:
        """Its optimised task graph, which lacks the keys of futures."""
        from dask._task_spec import convert_legacy_graph

        optimised = self.array.__dask_optimize__(self.array.dask, self.array.__dask_keys__())
        return dict(convert_legacy_graph(dict(optimised)))

    @cached_property
    def outside(self) -> frozenset[Hashable]:
        """Keys that no box computes for itself: futures, and work that many chunks share, as in a shuffle."""
        return _find_outside_keys(self.graph, self.keys)

    def box_graph(self, box: Box) -> BoxGraph:
        """Return the part of the graph that makes the chunks which `box` touches."""
        pieces = []
        for tile, piece in self.layout.pieces(box):
            chunk = self.layout.tile(tile)
            wanted = relative_slices(piece, chunk)
            pieces.append((self.keys[tile], shape_of(chunk), wanted, relative_slices(piece, box)))
        tasks: dict[Hashable, Any] = {}
        outside: dict[Hashable, None] = {}
        stack = [key for key, *_ in pieces]
        while stack:
            key = stack.pop()
            if key in self.outside:
                outside[key] = None
            elif key not in tasks:
                tasks[key] = self.graph[key]
                stack += tasks[key].dependencies
        return BoxGraph(tasks, tuple(outside), tuple(pieces), shape_of(box), self.dtype)


def _distinct_cuts(lengths: Sequence[int]) -> tuple[int, ...]:
    """Return the boundaries of chunks of these lengths. An empty chunk adds none."""
    cuts = map(int, itertools.accumulate(lengths, initial=0))
    return tuple(dict.fromkeys(cuts))


def _find_outside_keys(graph: Any, chunk_keys: Sequence[Hashable]) -> frozenset[Hashable]:
    """Return the keys that are not in the graph, and those that would cost too much to repeat for each box."""
    from dask.core import toposort
    from dask.task_spec import DataNode, Task

    readers = Counter(each for node in graph.values() for each in node.dependencies)
    readers.update(chunk_keys)
    too_many_readers = min(_MAX_READERS + 1, len(chunk_keys))
    dependencies = {key: node.dependencies & graph.keys() for key, node in graph.items()}

    outside = {key for key in readers if key not in graph}
    root_counts: dict[Hashable, int] = {}
    repeated: set[Hashable] = set()
    for key in toposort(graph, dependencies):
        node = graph[key]
        roots = sum(root_counts.get(each, 0) for each in node.dependencies)
        if not roots and not isinstance(node, DataNode):
            roots = 1
        # A shuffle's barrier is of a subclass of Task, and its readers run where the shuffle says.
        input_types = (type(graph.get(each)) for each in node.dependencies)
        follows_shuffle = any(kind.__mro__[1] is Task for kind in input_types)
        follows_repeats = not repeated.isdisjoint(node.dependencies)
        is_shared = readers[key] > 1 and roots > 0
        is_costly = roots > _MAX_ROOTS_IF_SHARED or readers[key] >= too_many_readers
        has_many_neighbours = follows_repeats and roots > _MAX_NEIGHBOURS
        if follows_shuffle or (is_shared and is_costly) or has_many_neighbours:
            outside.add(key)
        else:
            root_counts[key] = roots
            if is_shared or follows_repeats:
                repeated.add(key)
    return frozenset(outside)
