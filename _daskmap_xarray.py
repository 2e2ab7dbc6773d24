"""The entry point of daskmap's chunk manager.

xarray loads every chunk manager that is installed, even for a user of dask. Importing any module of daskmap imports
them all, so this one lies outside the package, and imports it only once the manager is used.
"""

import sys
from functools import cached_property
from typing import Any

from xarray.namedarray.parallelcompat import ChunkManagerEntrypoint


def _forward(name: str) -> Any:
    """Return a property that gives the real manager's attribute of this name."""
    return property(lambda self: getattr(self._manager, name))


class LazyManager(ChunkManagerEntrypoint[Any]):
    """Stands for `daskmap.xarray.DaskmapManager`."""

    def __init__(self) -> None:
        """Import nothing yet."""

    @cached_property
    def _manager(self) -> ChunkManagerEntrypoint[Any]:
        from daskmap.xarray import DaskmapManager

        return DaskmapManager()

    def is_chunked_array(self, data: Any) -> bool:
        return "daskmap" in sys.modules and self._manager.is_chunked_array(data)

    apply_gufunc = _forward("apply_gufunc")
    array_api = _forward("array_api")
    array_cls = _forward("array_cls")
    chunks = _forward("chunks")
    compute = _forward("compute")
    from_array = _forward("from_array")
    get_auto_chunk_size = _forward("get_auto_chunk_size")
    map_blocks = _forward("map_blocks")
    normalize_chunks = _forward("normalize_chunks")
    persist = _forward("persist")
    rechunk = _forward("rechunk")
    reduction = _forward("reduction")
    shuffle = _forward("shuffle")
    store = _forward("store")
    unify_chunks = _forward("unify_chunks")
