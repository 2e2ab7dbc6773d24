"""What xarray has made before it asks for the values, and how to take that back if they never come.

xarray writes all metadata first, and hands a chunk manager only the arrays. Which of those are new, and how long the
others were, is known only to xarray's own `to_zarr` and `to_netcdf`, further up the stack. The store cannot tell: a new
array looks like a template that other writers are filling in, and an append has already changed the lengths. Without
that knowledge a failed write would leave variables of NaN that open as if whole. So this module reads those functions'
variables. Where it finds none, it takes nothing to be new, and deletes nothing.
"""

import contextlib
import inspect
import os
import posixpath
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from daskmap.io.libraries import is_instance
from daskmap.io.urls import is_url
from daskmap.program.box import Shape

_NEW_STORE_MODES = ("w", "w-")


class Destination:
    """A store or a file of which nothing is known."""

    @property
    def directory(self) -> Path | None:
        """The directory that holds the file or the store, if that is on a file system."""
        return None

    def has_made(self, array: Any) -> bool:
        """Return whether xarray has just made this Zarr array, perhaps in place of another."""
        return False

    def has_emptied(self, path: str) -> bool:
        """Return whether xarray has just deleted what this file or directory held."""
        return False

    def leaves_chunks_open(self, array: Any) -> bool:
        """Return whether a Zarr array is one chunk only because its Tensor is, so that daskmap may choose others."""
        return False

    def refresh(self) -> None:
        """Bring consolidated metadata up to date."""

    def undo(self) -> str:
        """Take back what would otherwise pass for a finished write, and return a note on what is left."""
        return "The write is unfinished: some values of its variables are missing."


@dataclass(frozen=True)
class NetcdfFile(Destination):
    """The file of a call of `to_netcdf`."""

    path: Path
    is_new_file: bool

    @property
    def directory(self) -> Path:
        return self.path.parent

    def has_emptied(self, path: str) -> bool:
        return self.is_new_file and os.path.realpath(path) == os.path.realpath(self.path)

    def undo(self) -> str:
        if not self.is_new_file:
            return super().undo()
        self.path.unlink(missing_ok=True)
        return f"The unfinished file {self.path} has been deleted."


@dataclass(frozen=True)
class ZarrGroup(Destination):
    """The group of a call of `to_zarr`. Its arrays go by their paths within it."""

    group: Any
    is_new_group: bool
    is_consolidated: bool
    new: Sequence[str]
    """The arrays that xarray has made for Tensors."""
    without_chunks: Sequence[str]
    """Those of them for which no encoding gives chunks."""
    overwritten: Sequence[str]
    """The arrays in which Tensors replace values."""
    old_shapes: Mapping[str, Shape] = field(default_factory=dict)
    """The shapes that its arrays had, if the call appends to them."""

    @property
    def directory(self) -> Path | None:
        from daskmap.io.regions import root_directory

        root = root_directory(self.group)
        return root.parent if root else None

    def has_made(self, array: Any) -> bool:
        return _path_within(self.group, array) in self.new

    def has_emptied(self, path: str) -> bool:
        from daskmap.io.regions import root_directory

        root = root_directory(self.group)
        if not (root and self.is_new_group and os.path.isabs(path)):
            return False
        return Path(path).resolve().parent == (root / self.group.path).resolve()

    def leaves_chunks_open(self, array: Any) -> bool:
        return _path_within(self.group, array) in self.without_chunks and array.chunks == array.shape

    def refresh(self) -> None:
        import zarr

        if self.is_consolidated:
            with warnings.catch_warnings(action="ignore"):  # xarray's own call has given them.
                zarr.consolidate_metadata(self.group.store, zarr_format=self.group.metadata.zarr_format)

    def undo(self) -> str:
        import zarr

        group = zarr.open_group(self.group.store, path=self.group.path, mode="r+", use_consolidated=False)
        notes = []
        if self.new:
            for path in self.new:
                del group[path]
            notes.append(f"The unfinished variables have been deleted: {', '.join(self.new)}.")
        if self.old_shapes:
            for path, shape in self.old_shapes.items():
                array: Any = group[path]
                if array.shape != shape:
                    array.resize(shape)
            notes.append("What was appended has been removed.")
        if self.overwritten:
            notes.append(f"These variables may hold a mixture of old and new values: {', '.join(self.overwritten)}.")
        self.refresh()
        return " ".join(notes)


def find_destination(targets: Sequence[Any]) -> Destination:
    """Return what is known of the place that holds these arrays. Call it while xarray's writer is on the stack."""
    variables = _variables_of_the_writer()
    with contextlib.suppress(KeyError, AttributeError):  # They are xarray's own, and may change.
        if is_instance(targets[0], "zarr", "Array"):
            return _zarr_group(variables, targets)
        path = variables["normalized_path"]
        if isinstance(path, str) and not is_url(path):
            return NetcdfFile(Path(os.path.abspath(path)), is_new_file=variables["mode"] == "w")
    return Destination()


def _variables_of_the_writer() -> Mapping[str, Any]:
    frame = inspect.currentframe()
    while frame and frame.f_globals.get("__name__") != "xarray.backends.writers":
        frame = frame.f_back
    return frame.f_locals if frame else {}


def _zarr_group(variables: Mapping[str, Any], targets: Sequence[Any]) -> ZarrGroup:
    is_tree = "dt" in variables
    store = variables["root_store" if is_tree else "zstore"]
    paths = [_path_within(store.zarr_group, array) for array in targets]
    is_new_store = store._mode in _NEW_STORE_MODES
    if not is_new_store and (is_tree or not store._cache_members):
        raise KeyError("the arrays that were there before")
    old_shapes = {} if is_new_store else {path: array.shape for path, array in store.arrays()}

    def has_chunks(path: str) -> bool:
        group, name = posixpath.split(path)
        encodings = variables["encoding"].get(f"/{group}", {}) if is_tree else variables["encoding"]
        own = variables["dt" if is_tree else "dataset"][path].encoding
        encoding = encodings.get(name, own)
        return bool(encoding.get("chunks") or encoding.get("shards"))

    new = [path for path in paths if path not in old_shapes]
    return ZarrGroup(
        group=store.zarr_group,
        is_new_group=is_new_store,
        is_consolidated=store._consolidate_on_close,
        new=new,
        without_chunks=[path for path in new if not has_chunks(path)],
        overwritten=[path for path, array in zip(paths, targets, strict=True) if old_shapes.get(path) == array.shape],
        old_shapes=old_shapes if store._append_dim is not None else {},
    )


def _path_within(group: Any, array: Any) -> str:
    return array.path.removeprefix(group.path).lstrip("/")
