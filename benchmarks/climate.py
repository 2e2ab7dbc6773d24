"""The pipeline of examples/climate.py on data four times the cluster's memory, beside dask.array with flox.

Both sides run on the same two workers, and write the input's chunks with Zarr's default codec. The
time is from opening the store to the end of the write, so it has the planning and the building of graphs. The size of
the data is that of its decoded values, as xarray reports it. daskmap runs the example as it is, and dask.array
has two of its steps rewritten in the ways that suit it best.
"""

import argparse
import contextlib
import importlib
import logging
import math
import os
import shutil
import tempfile
import time
import warnings
from pathlib import Path

import dask.utils
import distributed
import fresh_plans  # noqa: F401
import numpy as np
import pandas as pd
import xarray as xr
import zarr
from example_code import example
from printing import print_host, print_row

import daskmap as dm

CLIMATE = example("climate")
WORKERS, TIMES_MEMORY = 2, 4
LATITUDES, LONGITUDES = 180, 360
CHUNKS = {"maps": (28, 180, 360), "blocks": (365, 45, 90)}
SMALL_YEARS = 2
SAMPLE = {"lat": slice(20, 26), "lon": slice(86, 94)}
"""These cells are checked against xarray on NumPy. They cross a corner of the region without data."""


def write_input(path, years, chunks):
    """About a year is made and packed. The later chunks are copies of its files, which is far quicker."""
    days = pd.date_range("1951-01-01", periods=365 * years)
    period = 365 // chunks[0]
    first = CLIMATE["daily_temperature"](days[: period * chunks[0]], LATITUDES, LONGITUDES)
    first.to_zarr(path, encoding={"t": CLIMATE["PACKING"] | {"chunks": chunks}})
    zarr.open_array(path / "t").resize((len(days), LATITUDES, LONGITUDES))
    shutil.rmtree(path / "time")
    xr.Dataset(coords={"time": days}).to_zarr(path.with_name("time.zarr"), mode="w")
    shutil.move(path.with_name("time.zarr") / "time", path)
    for row in range(period, math.ceil(len(days) / chunks[0])):
        shutil.copytree(path / f"t/c/{row % period}", path / f"t/c/{row}")
    zarr.consolidate_metadata(path)


def by_daskmap(source, target, chunks):
    temperature = xr.open_zarr(source, chunked_array_type="daskmap").t
    CLIMATE["summarise"](temperature).to_zarr(target, encoding={"smooth": {"chunks": chunks}})


def write_by_dask(results, target, chunks):
    results["smooth"] = results.smooth.chunk(dict(zip(results.smooth.dims, chunks, strict=True)))
    results["global_mean"] = results.global_mean.chunk(-1)
    results.to_zarr(target, encoding={"smooth": {"chunks": chunks}})


def by_dask_as_written(source, target, chunks):
    write_by_dask(CLIMATE["summarise"](xr.open_zarr(source).t), target, chunks)


def by_dask_tuned(source, target, chunks):
    longer_than_the_window = chunks[0] * math.ceil(CLIMATE["WINDOW"] / chunks[0])
    temperature = xr.open_zarr(source, chunks={"time": longer_than_the_window, "lat": chunks[1], "lon": chunks[2]}).t
    write_by_dask(CLIMATE["summarise"](temperature, tuned_anomalies, tuned_rolling_mean), target, chunks)


def tuned_anomalies(temperature):
    """The means are computed first, so that no chunk waits for them in memory. Subtracting them keeps the chunks."""
    import dask.array

    means = temperature.groupby("time.month").mean(method="map-reduce").data
    means = means.rechunk((-1, *temperature.chunks[1:])).persist()
    distributed.wait(means)
    months = dask.array.from_array(temperature.time.dt.month.values - 1, temperature.chunks[:1])
    operands = (temperature.data, "tyx", means, "myx", months, "t")
    anomalies = dask.array.blockwise(subtract_means, "tyx", *operands, concatenate=True, dtype=means.dtype)
    return temperature.copy(data=anomalies).drop_encoding()


def subtract_means(values, means, months):
    return values - means[months]


def tuned_rolling_mean(anomalies):
    """The steps of xarray's rolling mean. Its own count would cut each chunk into dozens."""

    def moving_sum(array):
        windows = array.rolling(time=CLIMATE["WINDOW"], center=True)
        keywords = {"fill_value": array.dtype.type(0), "sliding_window_view_kwargs": {"automatic_rechunk": False}}
        return windows.construct("window", **keywords).sum("window", skipna=False, dtype=array.dtype)

    counts = moving_sum(anomalies.notnull().astype("uint8"))
    return moving_sum(anomalies.fillna(0)) / counts.where(counts >= CLIMATE["LEAST_DAYS"])


CONTENDERS = {"daskmap": by_daskmap, "dask.array, tuned": by_dask_tuned, "dask.array, as written": by_dask_as_written}


def cpu_seconds(client):
    return time.process_time() + sum(client.run(time.process_time).values())


@contextlib.contextmanager
def measured_cluster(limit, notes):
    with dm.local_cluster(1, WORKERS, memory_limit=limit, silence_logs=logging.CRITICAL) as client:
        workers = set(client.nthreads())
        os.sync()
        cpu_before = cpu_seconds(client)
        start = time.perf_counter()
        try:
            yield
            notes["seconds"] = time.perf_counter() - start
            notes["cpu"] = cpu_seconds(client) - cpu_before
        finally:
            events = [event for topic in client.get_events().values() for _, event in topic if isinstance(event, dict)]
            pauses = sum(event.get("status") == "paused" for event in events)
            notes["workers"] = f"{pauses} pauses, {len(workers - set(client.nthreads()))} lost"


def check(target, expected):
    """The smoothed values are checked in some cells, and the global mean on some days."""
    written = xr.open_zarr(target, chunks=None)
    for days in (slice(400), slice(-40, None)):
        np.testing.assert_allclose(written.smooth.isel(time=days, **SAMPLE), expected.smooth[days], atol=1e-5)
    days = written.isel(time=slice(360, 370)).load()
    mean = days.smooth.weighted(np.cos(np.deg2rad(days.lat))).mean(["lat", "lon"])
    np.testing.assert_allclose(days.global_mean, mean, atol=1e-7)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--small", action="store_true", help=f"{SMALL_YEARS} years, which fit in memory")
    parser.add_argument("--limit", default="1400 MB", help="each worker's memory, from which the years follow")
    parser.add_argument("--chunks", nargs="+", choices=CHUNKS, default=list(CHUNKS))
    parser.add_argument("--as-written", action="store_true", help="also run dask.array without tuning, which is slow")
    arguments = parser.parse_args()
    warnings.filterwarnings("ignore", "Consolidated metadata")
    # Neither side is timed for these. At the top of this file, each worker would import them too.
    for module in ("dask.array", "flox.xarray"):
        importlib.import_module(module)
    limit = dask.utils.parse_bytes(arguments.limit)
    year_bytes = 365 * LATITUDES * LONGITUDES * 8
    years = SMALL_YEARS if arguments.small else math.ceil(TIMES_MEMORY * WORKERS * limit / year_bytes)
    print_host()
    print(f"{years} years: {years * year_bytes / (WORKERS * limit):.1f} × the cluster's memory.\n")
    print_row("chunks", "", "s", "CPU s", "time beside daskmap's", "workers", heading=True)
    for kind in arguments.chunks:
        with tempfile.TemporaryDirectory() as temporary:
            source, target = Path(temporary, "daily.zarr"), Path(temporary, "anomalies.zarr")
            write_input(source, years, CHUNKS[kind])
            expected = CLIMATE["summarise"](xr.open_zarr(source, chunks=None).t.isel(SAMPLE).load())
            own_seconds = None
            for name, contender in list(CONTENDERS.items())[: 3 if arguments.as_written else 2]:
                notes = {}
                try:
                    with measured_cluster(limit, notes):
                        contender(source, target, CHUNKS[kind])
                except distributed.KilledWorker:
                    print_row(kind, name, "workers were killed", "", "", notes["workers"])
                else:
                    check(target, expected)
                    own_seconds = own_seconds or notes["seconds"]
                    print_row(
                        kind, name, notes["seconds"], notes["cpu"], notes["seconds"] / own_seconds, notes["workers"]
                    )
                shutil.rmtree(target, ignore_errors=True)


if __name__ == "__main__":
    main()
