"""Monthly anomalies, a rolling mean and an area-weighted mean with xarray, from a packed daily Zarr store to another.

The pipeline is plain xarray. Opening the store with `chunked_array_type="daskmap"` makes it one program, which
reads the store twice and holds only a few chunks at a time.
"""

import tempfile
from pathlib import Path

import numpy as np
import pandas as pd
import xarray as xr

import daskmap as dm

PACKING = {"dtype": "int16", "scale_factor": 0.01, "add_offset": 280.0, "_FillValue": -9999}
WINDOW, LEAST_DAYS = 31, 16


def daily_temperature(days, latitudes, longitudes, seed=0):
    """Seasons and weather on a grid of this size, for these dates. One corner has no data, and a few are lost."""
    rng = np.random.default_rng(seed)
    lat = np.linspace(-89, 89, latitudes)
    lon = np.linspace(0, 360, longitudes, endpoint=False)
    seasons = np.cos(2 * np.pi * days.day_of_year.to_numpy() / 365.25)[:, None, None] * lat[:, None] / -6
    values = rng.standard_normal((len(days), latitudes, longitudes), "float32")
    values[values > 3.5] = np.nan
    values *= 3
    values += 300 - 0.5 * abs(lat[:, None]) + seasons
    values[:, : latitudes // 8, : longitudes // 4] = np.nan
    return xr.Dataset({"t": (("time", "lat", "lon"), values)}, {"time": days, "lat": lat, "lon": lon})


def monthly_anomalies(temperature):
    months = temperature.groupby("time.month")
    return months - months.mean()


def rolling_mean(anomalies):
    return anomalies.rolling(time=WINDOW, center=True, min_periods=LEAST_DAYS).mean()


def summarise(temperature, anomalies_of=monthly_anomalies, smoothed=rolling_mean):
    """Return the smoothed anomalies, and the mean of those over the globe."""
    smooth = smoothed(anomalies_of(temperature)).astype("float32")
    area = np.cos(np.deg2rad(smooth.lat))
    return xr.Dataset({"smooth": smooth, "global_mean": smooth.weighted(area).mean(["lat", "lon"])})


def compare(directory, years=8, latitudes=36, longitudes=72, memory="6 MiB"):
    """Run the pipeline with this budget on each worker, and print how far it is from xarray on NumPy."""
    source, target = directory / "daily.zarr", directory / "anomalies.zarr"
    days = pd.date_range("2001-01-01", periods=365 * years)
    encoding = {"t": PACKING | {"chunks": (28, latitudes, longitudes)}}
    daily_temperature(days, latitudes, longitudes).to_zarr(source, encoding=encoding, consolidated=False)

    temperature = xr.open_zarr(source, chunked_array_type="daskmap", consolidated=False).t
    results = summarise(temperature)
    results.to_zarr(target, consolidated=False, chunkmanager_store_kwargs={"memory": memory})

    print(f"{temperature.nbytes / 2**20:.0f} MiB of temperatures, with {memory} on each worker")
    expected = summarise(xr.load_dataset(source, engine="zarr", consolidated=False).t)
    written = xr.load_dataset(target, engine="zarr", consolidated=False)
    xr.testing.assert_allclose(written, expected, atol=1e-5)
    for name in written:
        print(f"{name} differs from NumPy by {float(abs(written[name] - expected[name]).max()):.1e}")


if __name__ == "__main__":
    with dm.local_cluster(1, 2), tempfile.TemporaryDirectory() as temporary:
        compare(Path(temporary))
