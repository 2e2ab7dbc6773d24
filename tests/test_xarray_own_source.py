"""A Dataset that is written into the store or the file that it reads gives the right values, or an error."""

import numpy as np
import pytest
import xarray as xr
from arrays import seq

import daskmap as dm

pytestmark = pytest.mark.filterwarnings("ignore:Consolidated metadata")

LAZY = {"chunked_array_type": "daskmap"}
DATASET = xr.Dataset({"a": (("time", "x"), seq(7, 6))})


@pytest.mark.parametrize("zarr_format", [2, 3])
def test_later_steps_are_appended_to_the_store_that_they_are_computed_from(tmp_path, cluster, zarr_format):
    DATASET.to_zarr(tmp_path, zarr_format=zarr_format, encoding={"a": {"chunks": (3, 2)}})
    opened = xr.open_zarr(tmp_path, **LAZY)
    (opened.isel(time=slice(2, None)) * 2).to_zarr(
        tmp_path, append_dim="time", chunkmanager_store_kwargs=cluster.options
    )
    expected = xr.concat([DATASET, DATASET.isel(time=slice(2, None)) * 2], "time")
    xr.testing.assert_identical(xr.load_dataset(tmp_path, engine="zarr"), expected)
    cluster.check(opened.a.data + 1, seq(7, 6) + 1)


def test_a_store_that_has_shrunk_is_not_read(tmp_path):
    DATASET.to_zarr(tmp_path)
    opened = xr.open_zarr(tmp_path, **LAZY)
    DATASET.isel(time=slice(3)).to_zarr(tmp_path, mode="w")
    with pytest.raises(dm.FormatError, match="Open it again"):
        opened.compute()


@pytest.mark.parametrize("compute", [True, False])
def test_a_store_that_xarray_has_emptied_is_named_as_the_cause(tmp_path, compute):
    DATASET.to_zarr(tmp_path)
    with pytest.raises(ValueError, match=r'just emptied.*mode="a"'):
        xr.open_zarr(tmp_path, **LAZY).rename(a="b").to_zarr(tmp_path, mode="w", compute=compute)


@pytest.mark.parametrize("engine", ["netcdf4", "h5netcdf"])
def test_a_netcdf_file_is_never_filled_with_its_own_fill_values(tmp_path, engine):
    def double_in_place(path, mode):
        DATASET.to_netcdf(path, engine=engine)
        with xr.open_dataset(path, engine=engine, chunks={}, **LAZY) as opened:
            doubled = opened * 2
        doubled.to_netcdf(path, engine=engine, mode=mode)

    double_in_place(tmp_path / "a.nc", "a")
    np.testing.assert_array_equal(xr.load_dataset(tmp_path / "a.nc", engine=engine).a, seq(7, 6) * 2)
    with pytest.raises(ValueError, match=r'just emptied.*mode="a"'):
        double_in_place(tmp_path / "w.nc", "w")
    assert not (tmp_path / "w.nc").exists()
