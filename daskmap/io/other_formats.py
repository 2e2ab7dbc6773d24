"""Tells a user how to open a file that `load` does not read. What a file holds counts for more than its name."""

import zipfile
from pathlib import Path

from daskmap.errors import FormatError

_NPY_SIGNATURE = b"\x93NUMPY"
_OPEN_DATASET = 'xarray.open_dataset(path, chunks={}, chunked_array_type="daskmap")'
_WITH_XARRAY = f"Open it with {_OPEN_DATASET}."
_WITH_H5PY = "Open it with h5py, and give a dataset to asarray()."
_ADVICE_BY_SIGNATURE = {
    b"CDF": _WITH_XARRAY,
    b"\x89HDF": f"{_WITH_H5PY} If it is netCDF, open it with {_OPEN_DATASET}.",
    b"\x0e\x03\x13\x01": "It is HDF4. Convert it to HDF5 first, with h4toh5.",
    **dict.fromkeys((b"\x1f\x8b", b"BZh", b"\xfd7zXZ", b"\x28\xb5\x2f\xfd"), "Unpack it first."),
}
_ADVICE_BY_SUFFIX = {
    **dict.fromkeys((".h5", ".hdf5"), _WITH_H5PY),  # The signature may come after a block of the user's.
    ".nc": _WITH_XARRAY,
    **dict.fromkeys((".bz2", ".xz", ".zst"), "Unpack it first."),
    ".csv": 'Read it with numpy.loadtxt(path, delimiter=","), and give the array to asarray().',
    **dict.fromkeys(
        (".txt", ".dat"), "If it lists a sparse tensor's entries, name it .tns. Read a table with numpy.loadtxt."
    ),
}


def refuse_other_formats(path: str) -> None:
    """Raise `FormatError` if the file is of a known format other than .npy."""
    with open(path, "rb") as file:
        start = file.read(len(_NPY_SIGNATURE))
    if start == _NPY_SIGNATURE:
        return
    if advice := _advice_for(path, start):
        raise FormatError(f"load() reads .npy, .tns, .ttx, .mtx and Zarr, and {path} is none of those. {advice}")


def _advice_for(path: str, start: bytes) -> str | None:
    for signature, advice in _ADVICE_BY_SIGNATURE.items():
        if start.startswith(signature):
            return advice
    if start.startswith(b"PK"):
        return _advice_for_archive(path)
    return _ADVICE_BY_SUFFIX.get(Path(path).suffix.lower())


def _advice_for_archive(path: str) -> str:
    try:
        with zipfile.ZipFile(path) as archive:
            names = set(archive.namelist())
    except zipfile.BadZipFile:
        return "It is a damaged ZIP archive."
    if names >= {"format.npy", "shape.npy", "data.npy"}:
        return "Open it with scipy.sparse.load_npz, and give the result to asarray()."
    if names >= {"fill_value.npy", "shape.npy", "data.npy"}:
        return "Open it with sparse.load_npz, and give the result to asarray()."
    if all(name.endswith(".npy") for name in names):
        return "Open it with numpy.load, and give an array to asarray()."
    if names & {"zarr.json", ".zarray", ".zgroup"}:
        return 'Unzip it, or open it with zarr.open(zarr.storage.ZipStore(path), mode="r") and use asarray().'
    return "Unpack it first."
