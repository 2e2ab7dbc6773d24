"""A damaged file raises FormatError, and the advice in a refusal works when it is followed."""

import json
import re

import dask.config
import numpy as np
import pytest
import scipy.sparse
import xarray as xr
import zarr
from arrays import assert_same, sample, seq

import daskmap as dm

A = seq(4, 6)
NOT_METADATA = [None, [], 3, "x", {}, -1, [-4, 6], [0, 0], [[1]], 1.5, {"name": None}]


def loads_or_is_refused(path):
    """Return whether it loads. A refusal is a FormatError, unless the file is whole and holds no numbers."""
    try:
        tensor = dm.load(path)
    except (dm.FormatError, TypeError) as error:
        assert str(path) in str(error)
        assert isinstance(error, dm.FormatError) or "has dtype" in str(error)
        return False
    assert min(tensor.shape, default=0) >= 0
    return True


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("}", " "),
        ("(4, 6)", "(-4,6)"),
        ("(4, 6), ", "(-4,-6),"),
        ("(4, 6)", "(-1, )"),
        ("(4, 6)", "'4, 6'"),
        ("{", "["),
    ],
)
def test_a_damaged_npy_header(tmp_path, old, new):
    np.save(tmp_path / "a.npy", A)
    contents = (tmp_path / "a.npy").read_bytes()
    (tmp_path / "a.npy").write_bytes(contents.replace(old.encode(), new.encode(), 1))
    assert not loads_or_is_refused(tmp_path / "a.npy")


@pytest.mark.filterwarnings("ignore")
def test_no_byte_of_an_npy_header_gives_another_error(tmp_path):
    path = tmp_path / "a.npy"
    np.save(path, A)
    contents = path.read_bytes()
    refused = 0
    for position in range(72):
        for byte in b"\0\n(-,9'":
            path.write_bytes(contents[:position] + bytes([byte]) + contents[position + 1 :])
            refused += not loads_or_is_refused(path)
    assert refused > 400


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(("zarr_format", "name"), [(3, "zarr.json"), (2, ".zarray"), (2, ".zattrs")])
def test_no_entry_of_zarrs_metadata_gives_another_error(tmp_path, zarr_format, name):
    zarr.create_array(tmp_path, data=A, zarr_format=zarr_format, attributes={"daskmap": 1})
    metadata = json.loads((tmp_path / name).read_text())
    for value in NOT_METADATA:
        (tmp_path / name).write_text(json.dumps(value))
        assert not loads_or_is_refused(tmp_path) or name == ".zattrs"
        for key in metadata:
            (tmp_path / name).write_text(json.dumps(metadata | {key: value}))
            loads_or_is_refused(tmp_path)


@pytest.mark.parametrize("entry", ["0xFFFFFFFFFFFFFFFF 1 5", "1 0XFFFFFFFF 5", "0x2 1 5", "1 1 0xFFFFFFFFFFFFFFFF"])
def test_hexadecimal_in_a_sparse_file(tmp_path, entry):
    (tmp_path / "a.mtx").write_text(f"%%MatrixMarket matrix coordinate integer general\n2 2 1\n{entry}\n")
    with pytest.raises(dm.FormatError, match=r"line 3.*0[xX]"):
        dm.load(tmp_path / "a.mtx")


def test_advice_on_other_formats_works(tmp_path):
    def advises(name, words):
        with pytest.raises(dm.FormatError, match=re.escape(words)):
            dm.load(tmp_path / name)
        return tmp_path / name

    xr.Dataset({"a": (("y", "x"), A)}).to_netcdf(tmp_path / "a.nc", engine="scipy")
    path = advises("a.nc", 'xarray.open_dataset(path, chunks={}, chunked_array_type="daskmap")')
    with xr.open_dataset(path, chunks={}, chunked_array_type="daskmap") as dataset:
        assert_same(dataset.a.data.compute(), A)

    scipy.sparse.save_npz(tmp_path / "a.npz", scipy.sparse.csr_array(A))
    assert_same(dm.asarray(scipy.sparse.load_npz(advises("a.npz", "scipy.sparse.load_npz"))).todense().compute(), A)

    with zarr.storage.ZipStore(tmp_path / "a.zip", mode="w") as store:
        zarr.create_array(store, data=A)
    path = advises("a.zip", 'zarr.open(zarr.storage.ZipStore(path), mode="r")')
    assert_same(dm.asarray(zarr.open(zarr.storage.ZipStore(path), mode="r")).compute(), A)

    np.savetxt(tmp_path / "a.csv", A, delimiter=",")
    assert_same(np.loadtxt(advises("a.csv", 'numpy.loadtxt(path, delimiter=",")'), delimiter=","), A)


REFUSED = {
    "eigvals": lambda a: dm.linalg.eigvals(a @ a),
    "reshape": lambda a: (a + 1).reshape(7, -1, 7).T.reshape(-1, 35) * 2,
    "roll": lambda a: dm.roll(a @ a, 1, axis=0).max(axis=0),
}


@pytest.mark.slow
@pytest.mark.parametrize("scratch", ["unset", "set", "beside the output"])
@pytest.mark.parametrize("program", REFUSED)
def test_advice_on_memory_works(tmp_path, program, scratch):
    zarr.create_array(tmp_path / "a", data=sample((280, 280)), chunks=(20, 20))
    tensor = REFUSED[program](dm.load(tmp_path / "a"))
    into = tmp_path / "out.zarr" if scratch == "beside the output" else "workers"
    with dask.config.set({"daskmap.scratch": tmp_path if scratch == "set" else None}):
        try:
            dm.plan(tensor, into=into, memory="100 KiB")
        except dm.DoesNotFit as refusal:
            message = str(refusal)
        else:
            assert program != "eigvals" and scratch != "unset"
            return
        budget = int(re.search(r"memory=(\d+)", message)[1])
        assert dm.plan(tensor, into=into, memory=budget).peak_bytes <= budget
    if "daskmap.scratch" in message:
        assert scratch == "unset"
        with dask.config.set({"daskmap.scratch": tmp_path}):
            assert dm.plan(tensor, into=into, memory="100 KiB").peak_bytes <= 100 << 10
