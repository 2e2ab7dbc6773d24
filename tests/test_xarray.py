"""xarray opens, computes and writes Tensors through the chunk manager, and gets what it gets with NumPy."""

import contextlib
import io
import os
import subprocess
import sys
import textwrap

import dask
import numcodecs
import numpy as np
import pandas as pd
import pytest
import xarray as xr
import zarr
from places import slow_unless

import daskmap as dm
from _daskmap_xarray import LazyManager
from daskmap.io.zarr.arrays import LocalZarrSource
from daskmap.program.values import sources_of
from daskmap.xarray import DaskmapManager

pytestmark = pytest.mark.filterwarnings(
    "ignore:Consolidated metadata", "ignore::zarr.errors.UnstableSpecificationWarning"
)

LAZY = {"chunked_array_type": "daskmap"}
PACKED = {"dtype": "i2", "scale_factor": 0.01, "add_offset": 280.0, "_FillValue": -9999}
FORMATS = {
    "Zarr 3": {"engine": "zarr", "zarr_format": 3},
    "Zarr 2": {"engine": "zarr", "zarr_format": 2},
    "netCDF4": {"engine": "netcdf4"},
    "h5netcdf": {"engine": "h5netcdf"},
    "NetCDF-3": {"engine": "scipy"},
}


def weather(days=24):
    rng = np.random.default_rng(0)
    temperature = rng.normal(280, 5, (days, 6, 8)).round(2)
    temperature[1, 2, 3] = np.nan
    time = pd.date_range("2000-01-01", periods=days)
    variables = {
        "t": (("time", "y", "x"), temperature, {"units": "K"}),
        "rain": (("time", "x"), rng.random((days, 8), "f4")),
        "land": (("y", "x"), rng.random((6, 8)) < 0.5),
        "station": ("x", np.array(list("abcdefgh"), object)),
        "checked": ("time", time + pd.Timedelta(days=3)),
        "height": ((), 2.0),
    }
    return xr.Dataset(variables, {"time": time, "x": np.arange(8.0)})


def wrapped(dataset):
    return dataset.chunk(**LAZY)


def save(dataset, path, form, options=None, **keywords):
    if FORMATS[form]["engine"] == "zarr":
        zarr_format = FORMATS[form]["zarr_format"]
        return dataset.to_zarr(path, zarr_format=zarr_format, chunkmanager_store_kwargs=options, **keywords)
    return dataset.to_netcdf(path, **FORMATS[form], **keywords)


def read(path, form="Zarr 3"):
    return xr.load_dataset(path, engine=FORMATS[form]["engine"])


def assert_identical(actual, expected):
    xr.testing.assert_identical(actual, expected)
    assert dict(actual.dtypes) == dict(expected.dtypes)


@contextlib.contextmanager
def as_default(cluster, **settings):
    """For `to_netcdf`, which passes on no options."""
    with cluster.client.as_current(), dask.config.set({"daskmap.spread": True, **settings}):
        yield


# Opening and computing


@pytest.mark.parametrize("form", slow_unless(FORMATS, ["Zarr 3", "netCDF4"]))
def test_the_workers_read_and_decode_what_xarray_opens(tmp_path, cluster, form):
    chunks = {"chunks" if "Zarr" in form else "chunksizes": (5, 6, 4)} if form != "NetCDF-3" else {}
    save(weather(), tmp_path / "a", form, encoding={"t": PACKED | chunks})
    expected = read(tmp_path / "a", form)
    with xr.open_dataset(tmp_path / "a", engine=FORMATS[form]["engine"], chunks={}, **LAZY) as dataset:
        assert all(isinstance(dataset[name].data, dm.Tensor) for name in ("t", "rain", "land"))
        (source,) = sources_of([dataset.t.data._view.value])
        assert (source.dtype, source.chunks) == (np.int16, (5, 6, 4) if chunks else (1, 1, 1))
        assert isinstance(source, LocalZarrSource) == ("Zarr" in form)
        run = cluster.check(dataset.t.data[3:] * 2, expected.t.data[3:] * 2)
        assert run.client_bytes == expected.t[3:].nbytes
        assert_identical(dataset.compute(**cluster.options), expected)


def test_a_selection_made_before_chunking_is_kept(tmp_path):
    save(weather(), tmp_path / "a", "Zarr 3", encoding={"t": PACKED})
    selection = {"time": slice(20, 2, -3), "y": 4, "x": [5, 0, 1]}
    dataset = wrapped(xr.open_zarr(tmp_path / "a", chunks=None).isel(selection))
    assert isinstance(dataset.t.data, dm.Tensor)
    assert_identical(dataset.compute(), read(tmp_path / "a").isel(selection))


def test_a_file_in_memory_is_read_by_the_client(cluster):
    contents = bytes(weather().to_netcdf(engine="h5netcdf"))
    with xr.open_dataset(io.BytesIO(contents), engine="h5netcdf", chunks={}, **LAZY) as dataset:
        cluster.check(dataset.t.data + 1, weather().t.data + 1)


def test_decode_cf_stays_lazy(tmp_path, runs):
    save(weather(), tmp_path / "a", "Zarr 3", encoding={"t": PACKED})
    decoded = xr.decode_cf(xr.open_zarr(tmp_path / "a", decode_cf=False, **LAZY)[["t"]])
    assert isinstance(decoded.t.data, dm.Tensor) and not runs
    xr.testing.assert_identical(decoded.t.compute(), read(tmp_path / "a").t)


def test_a_dataset_is_computed_and_persisted_as_one_program(cluster, runs):
    def program(dataset):
        return xr.Dataset({"mean": dataset.t.mean("time"), "total": dataset.rain.sum(), "name": dataset.station})

    persisted = program(wrapped(weather())).persist(**cluster.options)
    assert len(runs) == 1 and "persisted" in repr(persisted.total.data)
    xr.testing.assert_allclose(persisted.load(), program(weather()))
    assert len(runs) == 2 and isinstance(persisted.total.data, np.ndarray)


def test_what_xarray_asks_of_any_chunk_manager(runs):
    def program(dataset):
        (unified,) = xr.unify_chunks(dataset)
        first = dataset.t.variable.reduce(xr.core.duck_array_ops.first, "time")
        return xr.Dataset({"ones": xr.ones_like(unified.t), "first": first})

    made = program(wrapped(weather()))
    assert all(isinstance(each.data, dm.Tensor) for each in made.values()) and not runs
    assert_identical(made.compute(), program(weather()))


@pytest.mark.slow
def test_users_of_dask_get_dask_arrays_and_import_nothing_of_daskmap(tmp_path):
    save(weather(), tmp_path / "a", "Zarr 3")
    script = """
        import sys, xarray, _daskmap_xarray
        manager = _daskmap_xarray.LazyManager()
        assert not manager.is_chunked_array([]) and "daskmap" not in sys.modules
        assert type(xarray.open_zarr(sys.argv[1]).t.data).__module__.startswith("dask.")
        assert manager.is_chunked_array(xarray.open_zarr(sys.argv[1], chunked_array_type=manager).t.data)
    """
    subprocess.run([sys.executable, "-c", textwrap.dedent(script), tmp_path / "a"], check=True)


def test_the_entry_point_forwards_all_that_the_manager_has():
    public = {name for name in vars(DaskmapManager) if not name.startswith("_")}
    assert public <= vars(LazyManager).keys()


# apply_ufunc


def trend_and_rest(series, degree):
    steps = np.arange(series.shape[-1]) ** degree
    slope = series @ steps / (steps @ steps)
    return slope, series - slope[..., None] * steps


def applied(dataset):
    parallel = {"dask": "parallelized"}
    slope, rest = xr.apply_ufunc(
        trend_and_rest, dataset.t, 2, input_core_dims=[["time"], []], output_core_dims=[[], ["time"]], **parallel
    )
    histogram = xr.apply_ufunc(
        lambda series: np.histogram(series, 3, (0, 1))[0],
        dataset.rain,
        input_core_dims=[["time"]],
        output_core_dims=[["bin"]],
        vectorize=True,
        output_dtypes=[int],
        dask_gufunc_kwargs={"output_sizes": {"bin": 3}},
        **parallel,
    )
    product = xr.apply_ufunc(np.vecdot, dataset.t, dataset.rain, input_core_dims=[["time"]] * 2, **parallel)
    allowed = xr.apply_ufunc(np.hypot, dataset.t, dataset.rain, dask="allowed")
    return [each.data for each in (slope, rest, histogram, product, allowed)]


def test_apply_ufunc_is_cut_along_its_loop_dimensions(place):
    place.check(applied(wrapped(weather())), applied(weather()))


@pytest.mark.gpu
def test_apply_ufunc_gives_numpy_arrays_to_its_function_on_a_gpu():
    import cupy

    series = np.random.default_rng(0).random((12, 7))
    on_gpu = wrapped(xr.DataArray(dm.asarray(cupy.asarray(series)), dims=("x", "time")))
    sort = lambda block: np.sort(np.asarray(block))  # noqa: E731
    core = {"input_core_dims": [["time"]], "output_core_dims": [["time"]]}
    made = xr.apply_ufunc(sort, on_gpu, dask="parallelized", **core)
    assert (made.data.compute(machine=dm.Machine(1, 2), spread=True) == np.sort(series)).all()


def test_apply_ufunc_streams_within_the_budget(tmp_path, cluster):
    series = np.random.default_rng(0).random((100, 2000))
    zarr.create_array(tmp_path / "a", data=series, chunks=(100, 20))
    array = wrapped(xr.DataArray(dm.load(tmp_path / "a"), dims=("time", "x")))
    median = xr.apply_ufunc(np.median, array, input_core_dims=[["time"]], kwargs={"axis": -1}, dask="parallelized")
    cluster.check(median.data, np.median(series, axis=0), memory="300 KiB")


def test_apply_ufunc_names_what_is_wrong():
    t = wrapped(weather()).t
    with pytest.raises(TypeError, match="holds only numbers"):
        xr.apply_ufunc(lambda block: block.astype(str), t, dask="parallelized")
    with pytest.raises(ValueError, match="Pass output_dtypes"):
        xr.apply_ufunc(lambda block: block[5], t, dask="parallelized")
    with pytest.raises(ValueError, match="returned shape"):
        xr.apply_ufunc(np.ravel, t, dask="parallelized").compute()


# Writing


def derived(dataset):
    anomaly = dataset.t - dataset.t.mean("time")
    more = {"anomaly": anomaly, "again": anomaly, "turned": anomaly.T, "largest": anomaly.max()}
    return dataset.assign(more)


@pytest.mark.parametrize("form", slow_unless(FORMATS, ["Zarr 3", "netCDF4"]))
def test_a_dataset_is_written_by_one_run(tmp_path, cluster, runs, form):
    encoding = {"t": PACKED | ({"chunks": (5, 3, 4), "shards": (10, 6, 4)} if form == "Zarr 3" else {})}
    save(derived(weather()), tmp_path / "expected", form, encoding=encoding)
    # With a current client, xarray refuses to write NetCDF-3 through SciPy.
    with contextlib.nullcontext() if form == "NetCDF-3" else as_default(cluster):
        save(derived(wrapped(weather())), tmp_path / "a", form, encoding=encoding)
    assert len(runs) == 1 and sorted(os.listdir(tmp_path)) == ["a", "expected"]
    written = read(tmp_path / "a", form)
    xr.testing.assert_allclose(written, read(tmp_path / "expected", form))
    assert written.t.encoding["dtype"] == np.int16
    assert form != "Zarr 3" or (written.t.encoding["chunks"], written.t.encoding["shards"]) == ((5, 3, 4), (10, 6, 4))


@pytest.mark.parametrize("form", slow_unless(["Zarr 3", "h5netcdf"], []))
def test_a_dataset_larger_than_the_cluster_streams(tmp_path, cluster, form):
    def program(dataset):
        anomaly = dataset.a - dataset.a.mean("time")
        return xr.Dataset({"anomaly": anomaly, "square": anomaly**2, "mean": anomaly.mean("x")})

    dataset = xr.Dataset({"a": (("time", "x"), np.random.default_rng(0).random((1000, 800)))})
    dataset.to_zarr(tmp_path / "in", encoding={"a": {"chunks": (20, 100)}})
    with as_default(cluster, **{"daskmap.memory": dataset.nbytes // 16}):
        save(program(xr.open_zarr(tmp_path / "in", **LAZY)), tmp_path / "out", form)
    xr.testing.assert_allclose(read(tmp_path / "out", form), program(dataset))


@pytest.mark.parametrize("form", slow_unless(["Zarr 3", "Zarr 2"], ["Zarr 3"]))
def test_appending_and_regions_may_cut_through_chunks(tmp_path, cluster, form):
    whole = weather()[["t", "rain"]]
    encoding = {"t": PACKED | {"chunks": (4, 4, 3)}, "rain": {"chunks": (3, 8)}}
    path = tmp_path / "a"
    save(wrapped(whole.isel(time=slice(7))), path, form, cluster.options, encoding=encoding)
    save(wrapped(whole.isel(time=slice(7, None))), path, form, cluster.options, append_dim="time")
    xr.testing.assert_allclose(read(path), whole)

    region = {"time": slice(5, 22), "x": slice(2, 7)}
    save(wrapped(whole.isel(region) + 1), path, form, cluster.options, region=region, mode="a")
    save(wrapped(whole.rain.rename("snow") * 2), path, form, cluster.options, mode="a")
    expected = whole.assign(snow=whole.rain * 2).copy(deep=True)
    for name in whole:
        expected[name][region] += 1
    xr.testing.assert_allclose(read(path), expected)


def test_variables_may_be_replaced_by_what_is_computed_from_them(tmp_path):
    def swapped(dataset):
        return dataset.assign(a=dataset.b.roll(x=3), b=dataset.a.roll(x=-3))

    dataset = xr.Dataset({"a": ("x", np.arange(40.0)), "b": ("x", -np.arange(40.0))})
    dataset.to_zarr(tmp_path / "a", encoding={name: {"chunks": 4} for name in dataset})
    options = {"machine": dm.Machine(2, 2), "spread": True}
    save(swapped(xr.open_zarr(tmp_path / "a", **LAZY)), tmp_path / "a", "Zarr 3", options, mode="a")
    assert_identical(read(tmp_path / "a"), swapped(dataset))
    with pytest.raises(ValueError, match=r'just emptied.*mode="a"'):
        swapped(xr.open_zarr(tmp_path / "a", **LAZY)).to_zarr(tmp_path / "a", mode="w")


def test_chunk_keeps_tensors_and_sets_the_chunks_of_a_store(tmp_path):
    dataset = wrapped(weather()[["t"]]).chunk(time=7)
    assert isinstance(dataset.t.data, dm.Tensor)
    dataset.to_zarr(tmp_path / "a")
    dataset.to_zarr(
        tmp_path / "b", zarr_format=2, encoding={"t": {"chunks": (5, 6, 8), "dtype": ">f8"}}, align_chunks=True
    )
    for name, chunks in [("a", (7, 6, 8)), ("b", (5, 6, 8))]:
        assert zarr.open(tmp_path / name / "t").chunks == chunks
        assert_identical(xr.open_zarr(tmp_path / name, **LAZY).compute(), weather()[["t"]])


def test_other_variables_never_see_what_a_filter_has_rounded(tmp_path):
    values = np.random.default_rng(0).random((300, 200))
    zarr.create_array(tmp_path / "in", data=values, chunks=(10, 200))
    doubled = wrapped(xr.DataArray(dm.load(tmp_path / "in"), dims=("y", "x"))) * 2
    encoding = {"rough": {"filters": [numcodecs.Quantize(1, "f8")]}}
    dataset = xr.Dataset({"rough": doubled, "exact": doubled + 1})
    save(dataset, tmp_path / "a", "Zarr 2", {"memory": "300 KiB"}, encoding=encoding)
    written = read(tmp_path / "a")
    assert (written.exact == values * 2 + 1).all() and 0 < abs(written.rough - values * 2).max() < 0.1


def test_a_large_variable_is_not_one_chunk_unless_that_is_asked_for(tmp_path):
    ones = (("t", "x"), dm.ones((2000, 1000)))
    dataset = wrapped(xr.Dataset({"free": ones, "asked": ones}))
    encoding = {"asked": {"chunks": (2000, 1000)}}
    dataset.to_zarr(tmp_path / "now", encoding=encoding)
    dataset.to_zarr(tmp_path / "later", encoding=encoding, compute=False).compute()
    for name in ("now", "later"):
        group = zarr.open_consolidated(tmp_path / name)
        assert group["asked"].nchunks == 1 < group["free"].nchunks
        assert (group["free"][:] == 1).all()


@pytest.mark.slow
def test_a_delayed_write_runs_from_a_worker(tmp_path, cluster):
    delayed = wrapped(weather()).to_zarr(tmp_path / "a", compute=False)
    assert np.isnan(read(tmp_path / "a").t).all()
    cluster.client.compute(delayed).result(timeout=60)
    xr.testing.assert_equal(read(tmp_path / "a"), weather())


def test_a_tree_is_written(tmp_path):
    tree = xr.DataTree.from_dict({"a": weather()[["t"]], "a/b": weather()[["rain"]]})
    tree.chunk(**LAZY).to_zarr(tmp_path / "a")
    xr.testing.assert_equal(xr.open_datatree(tmp_path / "a", engine="zarr", chunks={}, **LAZY).compute(), tree)


def test_a_failed_write_leaves_nothing_that_looks_whole(tmp_path):
    def fail(slices):
        raise ZeroDivisionError

    good = weather()[["rain"]]
    bad = good.copy(data={"rain": dm.from_function(fail, good.rain.shape, "f4")})
    with pytest.raises(ZeroDivisionError, match="have been deleted: rain"):
        bad.to_zarr(tmp_path / "new")
    assert "rain" not in read(tmp_path / "new")

    good.to_zarr(tmp_path / "old")
    for dataset, keywords in [(bad, {"append_dim": "time"}), (bad.rename(rain="snow"), {"mode": "a"})]:
        with pytest.raises(ZeroDivisionError):
            dataset.to_zarr(tmp_path / "old", **keywords)
        assert_identical(read(tmp_path / "old"), good)
    with pytest.raises(ZeroDivisionError, match="mixture of old and new values: rain"):
        bad.isel(time=slice(5, None)).drop_vars("x").to_zarr(
            tmp_path / "old", mode="a", region={"time": slice(5, None)}
        )
    assert_identical(read(tmp_path / "old"), good)

    with pytest.raises(ZeroDivisionError):
        bad.to_netcdf(tmp_path / "a.nc")
    assert sorted(os.listdir(tmp_path)) == ["new", "old"]
