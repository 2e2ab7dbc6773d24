"""Everyday operations of xarray stay lazy on Tensors, and give what they give on NumPy."""

import sys
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
import xarray as xr
from places import Place, slow_unless

import daskmap as dm

pytestmark = pytest.mark.filterwarnings("ignore:Consolidated metadata", "ignore::RuntimeWarning")

DAYS = pd.date_range("2001-01-01", periods=146, freq="5D")
POINTS = {"lat": xr.DataArray([-40.0, 12.0, 55.0], dims="point"), "lon": xr.DataArray([10, 200, 95], dims="point")}


def weather():
    rng = np.random.default_rng(0)
    temperature = rng.normal(280, 5, (len(DAYS), 4, 6)).round(2)
    temperature[rng.random(temperature.shape) < 0.05] = np.nan
    temperature[40] = np.nan
    dimensions = ("time", "lat", "lon")
    variables = {
        "t": (dimensions, temperature, {"units": "K"}),
        "rain": (dimensions, rng.gamma(1, 2, temperature.shape).astype("f4")),
        "cover": (("lat", "lon"), rng.integers(0, 4, (4, 6))),
    }
    return xr.Dataset(variables, {"time": DAYS, "lat": [-60.0, -20.0, 20.0, 60.0], "lon": np.arange(0.0, 360, 60)})


def area(ds):
    return np.cos(np.deg2rad(ds.lat))


def anomalies(array, by):
    groups = array.groupby(by)
    return groups - groups.mean()


def assigned(array, where, value):
    array = array.copy()
    array.loc[where] = value
    return array


OPERATIONS = {
    # Selecting
    "sel a range": lambda ds: ds.t.sel(time=slice("2001-03", "2001-09"), lat=slice(-30, 90)) - 273.15,
    "sel lists": lambda ds: ds.t.sel(lat=[60, -60], lon=[300, 0, 120]),
    "sel nearest": lambda ds: ds.sel(lat=17, lon=[50, 250], method="nearest"),
    "sel points": lambda ds: ds.t.sel(POINTS, method="nearest"),
    "sel a season": lambda ds: ds.t.sel(time=ds.time.dt.season == "JJA"),
    "isel": lambda ds: ds.t.isel(time=[5, 90, 7, 7, 33, 140, 2], lon=slice(None, None, -2)),
    "isel where the largest is": lambda ds: ds.t.drop_vars("time").isel(ds.rain.argmax(["time"])),
    "drop_sel": lambda ds: ds.t.drop_sel(lon=[60, 240]),
    "thin": lambda ds: ds.t.thin(time=7).tail(time=9) - 273.15,
    "sortby": lambda ds: ds.assign_coords(lon=(ds.lon + 180) % 360 - 180).sortby("lon"),
    "reindex": lambda ds: ds.t.reindex(lat=[20, 0, -60]),
    "reindex forward": lambda ds: ds.rain.reindex(time=pd.date_range("2001-01-01", periods=40), method="ffill"),
    "align": lambda ds: ds.t.isel(time=slice(100)) - ds.rain.isel(time=slice(30, None)),
    "assign with loc": lambda ds: assigned(ds.t, {"lat": [-20, 60], "time": "2001-02"}, 0),
    "assign to points": lambda ds: assigned(
        ds.t, {name: ds[name].sel({name: at}, method="nearest") for name, at in POINTS.items()}, 0
    ),
    # Elementwise
    "arithmetic": lambda ds: np.hypot(ds.t - 273.15, ds.rain) * area(ds),
    "where": lambda ds: ds.t.where(ds.cover > 0),
    "xr.where": lambda ds: xr.where(ds.t > 280, ds.rain, -1),
    "fillna": lambda ds: ds.t.fillna(ds.t.mean("time")),
    "combine_first": lambda ds: ds.t.isel(lat=[0, 1]).combine_first(ds.rain),
    "clip": lambda ds: ds.t.clip(275, 285).round(1),
    "isin": lambda ds: ds.cover.isin([1, 3]),
    "astype": lambda ds: ds.rain.astype(int) + xr.ones_like(ds.cover),
    "apply_ufunc": lambda ds: xr.apply_ufunc(
        np.percentile, ds.rain, input_core_dims=[["time"]], kwargs={"q": 90, "axis": -1}, dask="parallelized"
    ),
    # Reductions
    "mean": lambda ds: ds.mean("lon"),
    "std": lambda ds: ds.t.std("time", ddof=1),
    "sum with min_count": lambda ds: ds.t.sum(["lat", "lon"], min_count=23),
    "max and min": lambda ds: ds.t.max("time") - ds.t.min("time"),
    "count": lambda ds: ds.t.count("time"),
    "any": lambda ds: (ds.rain > 8).any("time"),
    "median": lambda ds: ds.t.median("time"),
    "quantile": lambda ds: ds.t.quantile([0.1, 0.9], "time"),
    "argmax": lambda ds: ds.t.argmax("time"),
    "idxmax": lambda ds: ds.t.idxmax("lon"),
    "weighted mean": lambda ds: ds.t.weighted(area(ds)).mean(["lat", "lon"]),
    "weighted std": lambda ds: ds.t.weighted(area(ds)).std(["lat", "lon"]),
    "weighted quantile": lambda ds: ds.rain.isel(time=slice(8)).weighted(area(ds)).quantile(0.5, dim=["lat", "lon"]),
    "dot": lambda ds: xr.dot(ds.rain, ds.cover, dim=["lat", "lon"]),
    "corr": lambda ds: xr.corr(ds.t, ds.rain, "time"),
    "cov": lambda ds: xr.cov(ds.t, ds.rain, "time"),
    "polyfit": lambda ds: ds.rain.polyfit("lon", 1, skipna=False, full=True).drop_vars(
        ["lon_matrix_rank", "lon_singular_values"]
    ),
    "polyfit with gaps": lambda ds: ds.t.drop_vars("time").polyfit("time", 2, skipna=True),
    "polyval": lambda ds: xr.polyval(
        area(ds), ds.rain.isel(lat=0, lon=[0, 1], drop=True).rename(lon="degree").assign_coords(degree=[0, 1])
    ),
    "integrate": lambda ds: ds.rain.integrate("lat"),
    # Groups
    "groupby mean": lambda ds: ds.groupby("time.month").mean(),
    "groupby std": lambda ds: ds.t.groupby("time.season").std(),
    "groupby sum": lambda ds: ds.t.groupby("time.dayofyear").sum(),
    "groupby count": lambda ds: ds.t.groupby("time.month").count(...),
    "groupby median": lambda ds: ds.t.groupby("time.season").median(),
    "groupby quantile": lambda ds: ds.rain.groupby("time.year").quantile(0.9),
    "groupby cumsum": lambda ds: ds.rain.groupby("time.year").cumsum(),
    "groupby map": lambda ds: ds.t.groupby("time.month").map(lambda x: (x - x.mean("time")) / x.std("time")),
    "groupby two": lambda ds: ds.t.groupby(["time.year", "time.season"]).mean(),
    "groupby a map": lambda ds: ds.t.groupby(weather().cover).mean(),
    "groupby_bins": lambda ds: ds.t.groupby_bins("lon", [-1, 50, 55, 130, 200, 360]).mean(),
    "anomalies": lambda ds: anomalies(ds.t, "time.month"),
    "resample mean": lambda ds: ds.t.resample(time="MS").mean(),
    "resample max": lambda ds: ds.t.resample(time="QS-DEC").max(),
    "resample first": lambda ds: ds.t.resample(time="QS").first(),
    "resample last": lambda ds: ds.t.resample(time="QS").last(),
    "resample up": lambda ds: ds.rain.resample(time="2D").nearest(),
    "resample interpolate": lambda ds: ds.t.resample(time="2D").interpolate(),
    # Along an axis
    "rolling mean": lambda ds: ds.t.rolling(time=7, center=True, min_periods=3).mean(),
    "rolling max": lambda ds: ds.t.rolling(time=4, lon=2).max(),
    "rolling std": lambda ds: ds.t.rolling(time=5).std(),
    "rolling construct": lambda ds: ds.rain.rolling(time=3).construct("lag").dot(xr.DataArray([1, 2, 1], dims="lag")),
    "coarsen": lambda ds: ds.t.coarsen(time=4, lon=2, boundary="trim").mean(),
    "cumsum": lambda ds: ds.t.cumsum("time"),
    "cumulative": lambda ds: ds.rain.cumulative("lon").max(),
    "cumulative_integrate": lambda ds: ds.rain.cumulative_integrate("lon"),
    "diff": lambda ds: ds.t.diff("time"),
    "differentiate": lambda ds: ds.t.differentiate("lat"),
    "shift": lambda ds: ds.t.shift(time=3),
    "roll": lambda ds: ds.t.roll(lon=2, roll_coords=True),
    "pad": lambda ds: ds.t.pad(lon=2, mode="wrap").pad(lat=1),
    "ffill": lambda ds: ds.t.ffill("time"),
    "bfill": lambda ds: ds.t.bfill("time", limit=1),
    "interpolate_na": lambda ds: ds.t.interpolate_na("time"),
    "interp": lambda ds: ds.t.interp(lat=[-45, 0, 33], lon=[10, 100]),
    "interp at points": lambda ds: ds.t.interp(POINTS),
    "where with drop": lambda ds: ds.t.where(ds.lat > 0, drop=True),
    # Arranging
    "transpose": lambda ds: ds.t.transpose("lon", ...) + 1,
    "concat": lambda ds: xr.concat([ds.t, ds.rain], "member"),
    "concat datasets": lambda ds: xr.concat(
        [ds.isel(time=slice(90, None)), ds.isel(time=slice(9))], "time", "minimal", "minimal", "override"
    ),
    "merge": lambda ds: xr.merge([ds.t.isel(lat=[0, 1]), ds.rain.isel(lat=[1, 3])], join="outer", compat="override"),
    "stack": lambda ds: ds.t.stack(cell=["lat", "lon"]),
    "unstack": lambda ds: ds.t.stack(cell=["lat", "lon"]).isel(cell=slice(3, 20)).unstack(),
    "to_dataarray": lambda ds: ds[["t", "rain"]].to_dataarray(),
    "broadcast": lambda ds: ds.cover.broadcast_like(ds.t).expand_dims(member=2),
}
SLOW = ("groupby median", "groupby quantile", "groupby mean", "corr", "cov")


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    path = tmp_path_factory.mktemp("weather") / "weather.zarr"
    weather().to_zarr(path, encoding={name: {"chunks": (40, 2, 6)} for name in ("t", "rain")})
    return path


@pytest.fixture(scope="module")
def lazy(path):
    return xr.open_zarr(path, chunked_array_type="daskmap")


def as_dataset(result):
    return result if isinstance(result, xr.Dataset) else result.to_dataset(name="result")


def assert_as_numpy(result, operation, place):
    """The result is of Tensors, which several devices compute as planned."""
    result = as_dataset(result)
    with xr.set_options(use_flox=False):
        expected = as_dataset(operation(weather()))
    assert all(isinstance(each.data, dm.Tensor) for each in result.values())
    _, run = place.run([each.data for each in result.values()])
    computed = result.copy(data=dict(zip(result, run.results, strict=True)))
    xr.testing.assert_allclose(computed, expected, rtol=1e-5, atol=1e-6)
    assert result.dtypes == computed.dtypes == expected.dtypes


@pytest.fixture
def filling_by_pandas(monkeypatch):
    """xarray fills NumPy's arrays by bottleneck, which the tests do without."""

    def push(array, limit, axis):
        return np.apply_along_axis(lambda line: pd.Series(line).ffill(limit=limit), axis, array)

    monkeypatch.setitem(sys.modules, "bottleneck", SimpleNamespace(push=push))


@pytest.mark.parametrize("name", slow_unless(OPERATIONS, [name for name in OPERATIONS if name not in SLOW]))
def test_it_stays_lazy_and_is_right(name, lazy, runs, request):
    if "fill" in name:
        request.getfixturevalue("filling_by_pandas")
    result = OPERATIONS[name](lazy)
    assert not runs
    assert_as_numpy(result, OPERATIONS[name], Place(machine=dm.Machine(1, 2)))


@pytest.mark.parametrize("name", slow_unless(list(OPERATIONS)[::2], ["sel nearest", "anomalies", "rolling mean"]))
def test_it_is_right_on_workers(name, lazy, cluster, filling_by_pandas):
    assert_as_numpy(OPERATIONS[name](lazy), OPERATIONS[name], cluster)


@pytest.mark.parametrize("use_flox", [True, False])
@pytest.mark.parametrize("name", ["anomalies", "groupby std", "groupby sum", "groupby map", "resample mean"])
def test_groups_take_one_pass_with_flox_or_without(name, use_flox, lazy):
    with xr.set_options(use_flox=use_flox):
        result = OPERATIONS[name](lazy)
    plan = repr(dm.plan(result.data))
    assert "scatter add" in plan and "concatenate" not in plan


def test_dask_arrays_still_go_to_flox(lazy, spy):
    calls = spy(pytest.importorskip("flox.xarray"), "groupby_reduce")
    weather().chunk().t.groupby("time.month").mean()
    assert calls


def test_monthly_anomalies_of_a_tensor_that_is_wrapped_by_hand(cluster):
    values = np.random.default_rng(0).random((1095, 3))
    array = xr.DataArray(values, {"time": pd.date_range("2001", periods=1095)}, ("time", "x"))
    result = anomalies(array.copy(data=dm.asarray(values)), "time.month")
    cluster.check(result.data, anomalies(array, "time.month").data)


NEEDING_VALUES = {
    "where": lambda ds: ds.t.where(ds.cover > 0, drop=True),
    "dropna": lambda ds: ds.t.dropna("time", how="all"),
    "polyfit": lambda ds: ds.rain.polyfit("lon", 1),
    "sortby": lambda ds: ds.t.sortby(ds.rain.isel(lat=0, lon=0, drop=True)),
    "merge": lambda ds: xr.merge([ds.t, ds.t + 0], compat="no_conflicts"),
}


@pytest.mark.parametrize("name", NEEDING_VALUES)
def test_an_operation_that_needs_values_says_so(name, lazy):
    with pytest.warns(UserWarning, match=f"xarray's {name} needs the values") as caught:
        result = NEEDING_VALUES[name](lazy)
    assert {each.filename for each in caught if "needs the values" in str(each.message)} == {__file__}
    xr.testing.assert_allclose(result.compute(), NEEDING_VALUES[name](weather()))


REFUSED = {
    "groupby values": lambda ds: ds.t.groupby(ds.cover).mean(),
    "idxmax over dates": lambda ds: ds.t.idxmax("time"),
}


@pytest.mark.parametrize("name", REFUSED)
def test_an_operation_that_cannot_be_lazy_raises_before_any_run(name, lazy, runs):
    with pytest.raises(ValueError, match="chunked array"):
        REFUSED[name](lazy)
    assert not runs


@pytest.mark.filterwarnings("error")
def test_asking_for_values_gives_no_warning(lazy):
    mean = lazy.rain.mean(["time", "lon"])
    expected = weather().rain.mean(["time", "lon"])
    for values in (
        mean.values,
        mean.compute(),
        mean.persist(),
        mean.to_series(),
        np.asarray(mean),
        list(map(float, mean)),
    ):
        np.testing.assert_allclose(values, expected, rtol=1e-6)
    assert mean.equals(mean + 0)


@pytest.mark.parametrize("order", "CF")
def test_unravel_index(order):
    positions = np.array([[0, 59], [17, 30]])
    found = dm.compute(*np.unravel_index(dm.asarray(positions), (3, 4, 5), order))
    np.testing.assert_array_equal(found, np.unravel_index(positions, (3, 4, 5), order))
    for outside in (-1, 60):
        with pytest.raises(IndexError):
            dm.compute(*np.unravel_index(dm.asarray([outside]), (3, 4, 5), order))
