"""Packed and masked arrays decode as xarray decodes them, and `asarray` takes the array API's arguments."""

import warnings

import h5py
import numpy as np
import pytest
import xarray as xr
import zarr

import daskmap as dm

pytestmark = pytest.mark.filterwarnings("ignore:Consolidated metadata", "ignore::xarray.SerializationWarning")

VALUES = np.array([[np.nan, 280.1, 290.2, 273.0]] * 6) + np.arange(6)[:, None]
F4 = np.float32
ENCODINGS = {
    "packed": {"dtype": "i2", "scale_factor": 0.1, "add_offset": 273, "_FillValue": -9999},
    "single": {"dtype": "i2", "scale_factor": F4(0.1), "add_offset": F4(273), "_FillValue": -9999},
    "int32": {"dtype": "i4", "scale_factor": F4(0.1), "add_offset": F4(273), "_FillValue": -1},
    "scaled": {"dtype": "i2", "scale_factor": F4(0.5), "missing_value": -1},
    "masked short": {"dtype": "i2", "_FillValue": -1},
    "masked long": {"dtype": "i8", "_FillValue": -1},
    "masked float": {"dtype": "f4", "_FillValue": 1e20},
    "unsigned": {"dtype": "i1", "_Unsigned": "true", "add_offset": 100.0, "_FillValue": -1},
    "plain": {},
}


def write(path, form, encoding):
    """Have xarray write the values. Return a function that opens them, and what xarray reads."""
    dataset = xr.Dataset({"t": (("y", "x"), VALUES)})
    if form == "HDF5":
        dataset.to_netcdf(path, engine="h5netcdf", encoding={"t": encoding})
        expected = xr.load_dataset(path, engine="h5netcdf").t.values
        return lambda **decode: dm.asarray(h5py.File(path)["t"], **decode), expected
    dataset.to_zarr(path, zarr_format=form, encoding={"t": encoding})
    return lambda **decode: dm.load(path / "t", **decode), xr.load_dataset(path, engine="zarr").t.values


@pytest.mark.parametrize("form", [2, 3, "HDF5"])
@pytest.mark.parametrize("encoding", ENCODINGS)
def test_decoding_gives_the_bits_that_xarray_gives(tmp_path, form, encoding):
    open_tensor, expected = write(tmp_path / "a", form, ENCODINGS[encoding])
    assert np.isnan(expected[:, 0]).all() and np.allclose(expected[:, 1:], VALUES[:, 1:], atol=0.5)
    np.testing.assert_array_equal(open_tensor(decode=True).compute(), expected, strict=True)


@pytest.mark.parametrize("form", [2, 3, "HDF5"])
def test_packed_values_come_with_a_warning_unless_they_are_asked_for(tmp_path, form):
    open_packed, _ = write(tmp_path / "packed", form, ENCODINGS["packed"])
    open_plain, _ = write(tmp_path / "plain", form, {})
    with pytest.warns(UserWarning, match="scale_factor.*decode=True") as caught:
        assert open_packed().compute()[0, :3].tolist() == [-9999, 71, 172]
    assert caught[0].filename == __file__
    with warnings.catch_warnings(action="error"):
        assert open_packed(decode=False).dtype == np.int16
        open_plain()


def test_decoding_fuses_with_its_reader(tmp_path, cluster):
    open_tensor, expected = write(tmp_path / "a", 3, ENCODINGS["packed"])
    total = (open_tensor(decode=True)[:, :] * 2).sum(axis=0)
    assert len(dm.plan(total)._compiled.program.steps) == 1
    cluster.check(total, (expected * 2).sum(axis=0))


def test_attributes_that_are_not_numbers_are_named(tmp_path):
    array = zarr.create_array(tmp_path / "a", data=np.arange(3), attributes={"missing_value": [0, 2]})
    np.testing.assert_array_equal(dm.asarray(array, decode=True).compute(), [np.nan, 1, np.nan])
    array.attrs["scale_factor"] = "large"
    with pytest.raises(dm.FormatError, match=r"scale_factor.*'large'"):
        dm.load(tmp_path / "a", decode=True)


def test_asarray_converts_copies_and_stacks():
    array = np.arange(3)
    shared, copied = dm.asarray(array, copy=False), dm.asarray(array, "f4", copy=True)
    array[0] = 7
    assert (shared.compute()[0], copied.compute()[0], copied.dtype) == (7, 0, np.float32)
    assert dm.asarray([2**63, 1], dtype="u8").compute().tolist() == [2**63, 1]
    assert dm.asarray([[shared[0], 1], [2, shared.sum()]]).compute().tolist() == [[7, 1], [2, 10]]
    for given, dtype in [([1], None), (array, "f4")]:
        with pytest.raises(ValueError, match="without a copy"):
            dm.asarray(given, dtype, copy=False)
