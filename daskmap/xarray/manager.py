"""What xarray calls. Each method passes on to daskmap's own functions.

A Tensor reports one chunk along each axis, unless `chunk()` has just set others. xarray's `interp` keeps float32 on
Tensors as on dask.arrays, where NumPy's arrays give float64.
"""

import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
from xarray.namedarray.parallelcompat import ChunkManagerEntrypoint

from daskmap.api.compute import compute, persist
from daskmap.api.creation import full
from daskmap.api.inputs import asarray
from daskmap.api.tensor import Tensor, chunked_tensor, view_of
from daskmap.kernels.checks import is_numeric
from daskmap.xarray.dask_manager import pass_tensors_through
from daskmap.xarray.functions import apply_gufunc
from daskmap.xarray.gaps import fill_gaps
from daskmap.xarray.reading import is_lazy, lazy_decoder, tensor_of
from daskmap.xarray.writing import store

Chunks = tuple[tuple[int, ...], ...]


class DaskmapManager(ChunkManagerEntrypoint[Any]):
    """The chunk manager named "daskmap". A plan cuts each Tensor as it needs, so chunks change no computation."""

    def __init__(self) -> None:
        self.array_cls = Tensor
        pass_tensors_through()
        fill_gaps()

    # Making Tensors

    def from_array(self, data: Any, chunks: Any, **keywords: Any) -> Any:
        """Return a Tensor. Strings, dates and objects stay as they are, for xarray to read when they are needed."""
        if not is_numeric(data.dtype):
            return data.array if is_lazy(data) else data
        if not is_lazy(data):
            return self.rechunk(asarray(data), chunks)
        lengths = self.normalize_chunks(chunks, data.shape, dtype=data.dtype)
        is_cut = any(len(each) > 1 for each in lengths)
        tensor = tensor_of(data, tuple(max(each) if is_cut else 1 for each in lengths))
        return chunked_tensor(view_of(tensor))

    @property
    def array_api(self) -> Any:
        return _Namespace()

    # Chunks

    def chunks(self, data: Any) -> Chunks:
        return data.chunks

    def normalize_chunks(
        self, chunks: Any, shape: Any = None, limit: int | None = None, dtype: Any = None, previous_chunks: Any = None
    ) -> Chunks:
        from dask.array.core import normalize_chunks

        if not all(shape) or (dtype is not None and not is_numeric(dtype)):
            chunks = -1
        return normalize_chunks(chunks, shape, limit, dtype, previous_chunks)

    def get_auto_chunk_size(self) -> int:
        import dask.config
        from dask.utils import parse_bytes

        return parse_bytes(dask.config.get("array.chunk-size"))

    def rechunk(self, data: Any, chunks: Any, **keywords: Any) -> Any:
        return data.rechunk(chunks)

    def unify_chunks(self, *arguments: Any, **keywords: Any) -> tuple[dict[str, Chunks], list[Any]]:
        """Give each Tensor one chunk. The arguments are Tensors and the names of their dimensions, in turn."""
        tensors = [self.rechunk(tensor, -1) for tensor in arguments[::2]]
        chunks: dict[str, Any] = {}
        for tensor, dimensions in zip(tensors, arguments[1::2], strict=True):
            chunks.update(zip(dimensions, tensor.chunks, strict=True))
        return chunks, tensors

    def shuffle(self, x: Any, indexer: list[list[int]], axis: int, chunks: Any) -> Any:
        positions = np.fromiter(itertools.chain.from_iterable(indexer), np.intp)
        return np.take(x, positions, axis)

    # Applying functions

    def apply_gufunc(
        self,
        func: Callable[..., Any],
        signature: str,
        *args: Any,
        axes: Sequence[tuple[int, ...]] | None = None,
        keepdims: bool = False,
        output_dtypes: Any = None,
        vectorize: bool | None = None,
        output_sizes: Mapping[str, int] | None = None,
        meta: Any = None,
        allow_rechunk: bool = True,
        **keywords: Any,
    ) -> Any:
        if axes is not None or keepdims or keywords:
            raise TypeError("of dask_gufunc_kwargs, Tensors take only output_sizes, meta and allow_rechunk")
        if output_dtypes is None and meta is not None:
            output_dtypes = [each.dtype for each in (meta if isinstance(meta, tuple) else [meta])]
        return apply_gufunc(func, signature, args, output_dtypes, output_sizes or {}, bool(vectorize))

    def map_blocks(self, func: Callable[..., Any], *args: Any, dtype: Any = None, **keywords: Any) -> Any:
        """Apply an elementwise function, as xarray's decoders are. One that makes dates or strings runs at once."""
        if dtype is not None and not is_numeric(dtype):
            return func(*self.compute(*args), **keywords)
        if keywords:
            raise TypeError(f"map_blocks on Tensors is for elementwise functions, and takes no {min(keywords)}=")
        if decoder := lazy_decoder(func):
            return decoder(*args)
        signature = ",".join(["()"] * len(args)) + "->()"
        return self.apply_gufunc(func, signature, *args, output_dtypes=dtype)

    def reduction(
        self,
        arr: Any,
        func: Callable[..., Any],
        combine_func: Callable[..., Any] | None = None,
        aggregate_func: Callable[..., Any] | None = None,
        axis: int | Sequence[int] | None = None,
        dtype: Any = None,
        keepdims: bool = False,
    ) -> Any:
        """Reduce by a function of NumPy arrays, such as that of `first`. It gets the reduced axes whole."""
        axes = np.lib.array_utils.normalize_axis_tuple(range(arr.ndim) if axis is None else axis, arr.ndim)

        def reduce(array: Any) -> Any:
            last_axes = tuple(range(array.ndim - len(axes), array.ndim))
            partial = func(array, axis=last_axes, keepdims=True)
            return (aggregate_func or func)(partial, axis=last_axes, keepdims=False)

        moved = np.moveaxis(arr, axes, range(-len(axes), 0))
        signature = f"({','.join(f'axis{each}' for each in axes)})->()"
        reduced = self.apply_gufunc(reduce, signature, moved, output_dtypes=dtype)
        return np.expand_dims(reduced, axes) if keepdims else reduced

    # Running

    def compute(self, *data: Any, **options: Any) -> tuple[Any, ...]:
        """Compute the Tensors as one program, with the options of `daskmap.compute`."""
        computed = _run_together(compute, data, options)
        return tuple(np.asarray(each) if isinstance(each, np.generic) else each for each in computed)

    def persist(self, *data: Any, **options: Any) -> tuple[Any, ...]:
        """Persist the Tensors as one program, with the options of `daskmap.persist`."""
        return _run_together(persist, data, options)

    def store(self, sources: Any, targets: Any, **keywords: Any) -> Any:
        """Write the Tensors as one program. Beside xarray's own keywords, it takes the options of `daskmap.compute`."""
        regions = keywords.pop("regions", None)
        if isinstance(sources, Tensor):
            sources, targets, regions = [sources], [targets], [regions]
        computes = bool(keywords.pop("compute", True))
        # Each chunk or file has one writer, so there is nothing to lock.
        options: Any = {name: value for name, value in keywords.items() if name not in ("lock", "flush")}
        return store(sources, targets, regions or [None] * len(sources), computes, options)


def _run_together(run: Callable[..., Any], data: Sequence[Any], options: Mapping[str, Any]) -> tuple[Any, ...]:
    """Return the data with a result in place of each Tensor."""
    tensors = [each for each in data if isinstance(each, Tensor)]
    results = iter(run(*tensors, **options) if tensors else ())
    return tuple(next(results) if isinstance(each, Tensor) else each for each in data)


class _Namespace:
    """Of a chunk manager's functions, xarray calls only `full`, and with the arguments of dask.array's."""

    def full(self, shape: Any, fill_value: Any, dtype: Any = None, **chunking: Any) -> Any:
        if dtype is not None and not is_numeric(dtype):
            return np.full(shape, fill_value, dtype)
        return chunked_tensor(view_of(full(shape, fill_value, dtype=dtype)))
