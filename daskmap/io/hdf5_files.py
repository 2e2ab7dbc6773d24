"""Opens HDF5 files on workers, in spite of the client's locks, and with the filters that they need."""

import contextlib
import os
from collections.abc import Iterator
from typing import Any

_OPEN_OPTIONS: tuple[dict[str, bool], ...] = (
    {},
    # The client holds the lock, or the file system has no locks.
    {"locking": False},
    # The file has a writer in SWMR mode.
    {"locking": False, "swmr": True},
)


@contextlib.contextmanager
def open_file(path: str, is_flushed: bool) -> Iterator[Any]:
    """Open a file for reading. `is_flushed` says that it is safe to read even if it is marked as being written."""
    import h5py

    with contextlib.ExitStack() as stack:
        try:
            file = _open_by_name(path)
        except OSError:
            if not is_flushed:
                raise
            # HDF5 neither locks a file nor looks at its mark when it reads through a Python file object.
            raw = stack.enter_context(open(path, "rb"))
            file = h5py.File(raw, rdcc_nbytes=0)
        with file:
            yield file


def _open_by_name(path: str) -> Any:
    import h5py

    errors = []
    for options in _OPEN_OPTIONS:
        try:
            return h5py.File(path, rdcc_nbytes=0, **options)
        except OSError as error:
            errors.append(error)
    raise errors[0]


@contextlib.contextmanager
def load_filters(dataset: Any) -> Iterator[None]:
    """Register hdf5plugin's filters if the dataset needs more than HDF5 has. An error names those still missing."""
    if _missing_filters(dataset):
        with contextlib.suppress(ImportError):
            import hdf5plugin  # noqa: F401
    try:
        yield
    except OSError as error:
        if missing := _missing_filters(dataset):
            error.add_note(f"{dataset.name} needs the HDF5 filters {missing}. Install hdf5plugin on the workers.")
        raise


def _missing_filters(dataset: Any) -> list[int]:
    import h5py

    properties = dataset.id.get_create_plist()
    filters = [properties.get_filter(position)[0] for position in range(properties.get_nfilters())]
    return [number for number in filters if not h5py.h5z.filter_avail(number)]


def files_open_for_writing() -> list[Any]:
    """Return the HDF5 files that this process has open for writing, through any handle."""
    import h5py

    # A dataset or a group keeps its file open after the File object has gone.
    kinds = h5py.h5f.OBJ_FILE | h5py.h5f.OBJ_GROUP | h5py.h5f.OBJ_DATASET
    files = {}
    for handle in h5py.h5f.get_obj_ids(types=kinds):
        with contextlib.suppress(ValueError, RuntimeError):  # Another thread has just closed it.
            file = h5py.File(handle)
            if file.mode != "r":
                files[file.id.fileno] = file
    return list(files.values())


def is_marked_while_open(file: Any) -> bool:
    """Return whether the file's format has a mark that keeps readers out, as under `libver="latest"`."""
    superblock_version = file.id.get_create_plist().get_version()[0]
    return superblock_version >= 3


def is_at(file: Any, path: str) -> bool:
    """Return whether the open file is the one now at `path`. It may have been replaced since it was opened."""
    if file.driver != "sec2" or not os.path.exists(path):
        return False
    return os.path.samestat(os.fstat(file.id.get_vfd_handle()), os.stat(path))
