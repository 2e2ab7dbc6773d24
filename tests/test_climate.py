"""The pipeline of examples/climate.py streams from Zarr to Zarr, and gives what xarray gives on NumPy."""

from dataclasses import asdict

import dask.array
import numpy as np
import pandas as pd
import pytest
import xarray as xr
from places import slow_unless

import daskmap as dm
from benchmarks.example_code import example
from daskmap.api.driver import Driver
from daskmap.topology import cpu_rates

pytestmark = pytest.mark.filterwarnings("ignore:Consolidated metadata")

CLIMATE = example("climate")
TWO_CPUS = dm.Machine(1, 2, **asdict(cpu_rates(1)))


class Planned(Exception):
    """Stops a write before it runs, and holds its plan."""


def stop(driver, compiled, options):
    raise Planned(compiled.executable.plan)


def plan_of_write(results, path, monkeypatch, **keywords):
    monkeypatch.setattr(Driver, "_run", stop)
    with pytest.raises(Planned) as stopped:
        results.to_zarr(path, chunkmanager_store_kwargs={"machine": TWO_CPUS, "memory": "800 MB"}, **keywords)
    return stopped.value.args[0]


def sixty_years(path, chunks):
    """Only the metadata is written."""
    days = pd.date_range("1951-01-01", periods=60 * 365)
    values = dask.array.zeros((len(days), 180, 360), chunks=-1)
    dataset = xr.Dataset({"t": (("time", "lat", "lon"), values)}, {"time": days, "lat": np.arange(-89.5, 90)})
    dataset.to_zarr(path, compute=False, safe_chunks=False, encoding={"t": CLIMATE["PACKING"] | {"chunks": chunks}})
    return xr.open_zarr(path, chunked_array_type="daskmap").t


def count_passes(plan):
    """How many times over the plan reads the packed input."""
    program = plan.streamed_program
    (packed,) = (tensor for tensor, variable in enumerate(program.tensors) if variable.dtype == "int16")
    return sum(packed in step.inputs for step in program.steps)


@pytest.mark.parametrize("chunks", slow_unless([(28, 180, 360), (365, 45, 90)], [(28, 180, 360)]))
def test_the_input_is_read_twice_and_nothing_goes_to_scratch(chunks, tmp_path, monkeypatch):
    results = CLIMATE["summarise"](sixty_years(tmp_path / "daily.zarr", chunks))
    plan = plan_of_write(results, tmp_path / "out.zarr", monkeypatch, encoding={"smooth": {"chunks": chunks}})
    assert count_passes(plan) <= 2
    assert not plan.uses_scratch


@pytest.mark.slow
@pytest.mark.parametrize("chunks", [(28, 24, 48), (365, 8, 12)], ids=str)
def test_data_of_four_times_the_budgets_streams_through_workers(chunks, cluster, runs, tmp_path):
    days = pd.date_range("2001-01-01", periods=20 * 365)
    encoding = {"t": CLIMATE["PACKING"] | {"chunks": chunks}}
    CLIMATE["daily_temperature"](days, 24, 48).to_zarr(tmp_path / "daily.zarr", encoding=encoding)
    temperature = xr.open_zarr(tmp_path / "daily.zarr", chunked_array_type="daskmap").t
    options = cluster.options | {"memory": temperature.nbytes // (4 * 4)}
    CLIMATE["summarise"](temperature).to_zarr(tmp_path / "out.zarr", chunkmanager_store_kwargs=options)

    ((_, compiled, _),) = runs
    assert not compiled.executable.plan.uses_scratch
    events = [event for topic in cluster.client.get_events().values() for _, event in topic if isinstance(event, dict)]
    assert not any(event.get("status") == "paused" for event in events)
    expected = CLIMATE["summarise"](xr.load_dataset(tmp_path / "daily.zarr").t)
    xr.testing.assert_allclose(xr.load_dataset(tmp_path / "out.zarr"), expected, atol=1e-5)


@pytest.mark.slow
def test_the_example_checks_its_result(tmp_path, capsys):
    CLIMATE["compare"](tmp_path, years=3, latitudes=16, longitudes=32, memory="2 MiB")
    assert capsys.readouterr().out.count("differs from NumPy") == 2
