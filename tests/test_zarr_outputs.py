"""`to_zarr` writes the chunks, shards and names that are asked for, and keeps a dataset readable."""

import os
from functools import partial
from types import SimpleNamespace

import fsspec
import numpy as np
import pytest
import xarray as xr
import zarr
from arrays import assert_same, seq
from hypothesis import given, settings
from hypothesis import strategies as st
from places import PADDING_BYTES, slow_unless

import daskmap as dm
from daskmap.api.driver import Driver
from daskmap.api.outputs import IntoStorage
from daskmap.api.tensor import view_of
from daskmap.io.regions import RegionTarget
from daskmap.program.box import whole

pytestmark = pytest.mark.filterwarnings("ignore:Consolidated metadata")

A = seq(14, 9)
PACKED = {"dtype": "i2", "scale_factor": 0.5, "add_offset": 3.0, "_FillValue": -9999}


@pytest.fixture(params=["path", "URL"])
def root(request, tmp_path):
    if request.param == "path":
        yield str(tmp_path / "g.zarr")
    else:
        yield f"memory://{tmp_path.name}/g.zarr"
        fsspec.filesystem("memory").rm(tmp_path.name, recursive=True)


def test_chunks_shards_and_names_are_those_of_the_tensors_own_axes(tmp_path, cluster):
    tensor = (dm.asarray(A) + 1).T[:, None]
    names = ("x", None, "t")
    tensor.to_zarr(tmp_path / "a", chunks=(2, 1, 3), shards=(4, 2, 6), dimension_names=names, **cluster.options)
    array = zarr.open(tmp_path / "a")
    assert (array.chunks, array.shards, array.metadata.dimension_names) == ((2, 1, 3), (4, 2, 6), names)
    assert_same(array[...], (A + 1).T[:, None])


@settings(max_examples=12)
@given(st.lists(st.tuples(st.integers(0, 9), st.integers(1, 5), st.integers(1, 3)), max_size=3), st.booleans())
def test_any_chunks_and_shards_hold_the_values(tmp_path_factory, axes, has_shards):
    values = seq(*(extent for extent, _, _ in axes))
    chunks = tuple(chunk for _, chunk, _ in axes)
    shards = tuple(chunk * count for _, chunk, count in axes) if has_shards else None
    path = tmp_path_factory.mktemp("any") / "a"
    (-dm.asarray(values.T)).T.to_zarr(path, chunks=chunks, shards=shards, machine=dm.Machine(2, 2), spread=True)
    assert zarr.open(path).chunks == chunks
    assert_same(dm.load(path).compute(), -values)


RESULTS = {
    "inputs and repeats": lambda a, loop: [a, a, a.T, -a, -a],
    "results that read results": lambda a, loop: [a @ a, (a @ a).sum(0), np.exp(a @ a / 99), (a @ a).max()],
    "slices and loops": lambda a, loop: [(a + 1)[3:], (a + 1)[:, ::2], loop(0, 2, lambda i, v: a @ v, a[0]), a[0] * 2],
}


def loop_in_python(lower, upper, body, state):
    for count in range(lower, upper):
        state = body(count, state)
    return state


@pytest.mark.parametrize("memory", slow_unless([None, "150 KiB"], [None]))
@pytest.mark.parametrize("program", RESULTS)
def test_several_results_are_stored_by_one_run_that_goes_as_planned(tmp_path, cluster, program, memory):
    values = np.random.default_rng(0).random((150, 150))
    stored = dm.asarray(zarr.create_array(tmp_path / "in", data=values, chunks=(15, 30)))
    views = [view_of(each) for each in RESULTS[program](stored, dm.fori_loop)]
    arrays = []
    make_targets = []
    for number, view in enumerate(views):
        chunks = (13 + number,) * len(view.shape)
        arrays.append(zarr.create_array(tmp_path / str(number), shape=view.shape, dtype=view.dtype, chunks=chunks))
        place = {"array": arrays[-1], "region": whole(view.shape), "draft_id": ""}
        make_targets.append(partial(RegionTarget.create, axes=view.axes, **place))
    into = IntoStorage(tmp_path, chunks=[array.chunks for array in arrays])
    driver = Driver(views, into, cluster.options | {"memory": memory})
    compiled = driver.compile()
    measured = driver.write(compiled, make_targets, measured=True).measurement
    schedule = compiled.executable.plan.schedule
    assert measured.inter_node_bytes == sum(cost.inter_node_bytes for cost in schedule.costs)
    assert measured.peak_bytes <= schedule.peak_bytes + PADDING_BYTES and measured.devices_used > 1
    for array, expected in zip(arrays, RESULTS[program](values, loop_in_python), strict=True):
        np.testing.assert_allclose(array[...], expected)


def test_a_sharded_result_streams_within_the_budget(tmp_path):
    dm.random((600, 500), seed=1).to_zarr(tmp_path / "a", shards=(50, 100), memory="300 KiB")
    assert_same(zarr.open(tmp_path / "a")[...], np.random.default_rng(1).random((600, 500)))


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"chunks": (2,)}, "for each axis"),
        ({"chunks": (2, 0)}, "positive"),
        ({"chunks": "auto"}, "an integer"),
        ({"chunks": {1: 7, 2: 3}}, "an integer"),
        ({"dimension_names": {"t", "x"}}, "a string"),
        ({"chunks": 2, "shards": (4, 3)}, "multiple"),
        ({"dimension_names": "tx"}, "a name for each axis"),
        ({"dimension_names": (0, 1)}, "a string"),
    ],
)
def test_bad_options_are_refused_before_anything_is_written(tmp_path, options, cause):
    with pytest.raises((ValueError, TypeError), match=cause):
        dm.asarray(A).to_zarr(tmp_path / "a", **options)
    assert not os.listdir(tmp_path)


@pytest.mark.parametrize(("zarr_format", "consolidated"), [(3, True), (3, False), (2, True)])
def test_a_dataset_still_opens_after_its_variables_are_replaced_and_added(root, zarr_format, consolidated):
    attributes = {"units": "K", "valid_range": [0, 300]}
    dataset = xr.Dataset({"a": (("t", "x"), A, attributes), "b": ("x", np.arange(9))})
    form = {"group": "inner", "zarr_format": zarr_format, "consolidated": consolidated}
    dataset.to_zarr(root, encoding={"a": PACKED}, **form)
    (dm.load(f"{root}/inner/a", decode=True) * 2 - 2).to_zarr(f"{root}/inner/a", overwrite=True)
    dm.asarray(np.arange(14)).to_zarr(f"{root}/inner/c", dimension_names=["t"])
    expected = dataset.assign(a=(("t", "x"), A * 2 - 2, {"units": "K"}), c=("t", np.arange(14)))
    opened = xr.open_zarr(root, chunks=None, **form).load()
    xr.testing.assert_identical(opened, expected)
    assert opened.c.dtype == np.int64


def test_a_variable_that_would_not_suit_its_dataset_is_refused(root):
    dataset = xr.Dataset({"a": (("t", "x"), A), "b": ("x", np.arange(9))})
    dataset.to_zarr(root, zarr_format=2)
    for values, options, cause in [
        (A.T, {}, "'x' has the extent 9"),
        (A[0], {}, "Pass dim"),
        (A, {"shards": 4}, "no sh"),
    ]:
        with pytest.raises(ValueError, match=cause):
            dm.asarray(values).to_zarr(f"{root}/a", overwrite=True, **options)
    dm.asarray(A[:5]).to_zarr(f"{root}/a", overwrite=True)
    xr.testing.assert_identical(xr.open_zarr(root, chunks=None), dataset.isel(t=slice(5)))


@pytest.mark.parametrize("name", ["a::b.zarr", "n" * 250, "é" * 127, "in memory [1]*?#%20.zarr", "a://b"], ids=range(5))
def test_any_name_is_a_path(tmp_path, monkeypatch, cluster, name):
    monkeypatch.chdir(tmp_path)
    for path in (f"./{name}", tmp_path / name):
        dm.asarray(A).to_zarr(path, overwrite=True)
    assert cluster.check(-dm.load(f"./{name}"), -A).client_bytes == A.nbytes


@pytest.mark.parametrize("zarr_format", [2, 3])
def test_a_new_variable_without_dimension_names_does_not_break_its_dataset(root, zarr_format):
    dataset = xr.Dataset({"a": (("t", "x"), A)})
    dataset.to_zarr(root, zarr_format=zarr_format)
    with pytest.raises(ValueError, match="Pass dimension_names"):
        dm.asarray(A).to_zarr(f"{root}/b")
    dm.asarray(A).sum().to_zarr(f"{root}/total")
    xr.testing.assert_identical(xr.open_zarr(root, chunks=None), dataset.assign(total=A.sum()))


def test_a_group_that_is_not_consolidated_still_takes_an_array_without_names(tmp_path):
    xr.Dataset({"a": (("t", "x"), A)}).to_zarr(tmp_path, consolidated=False)
    with pytest.warns(UserWarning, match="Pass dimension_names") as caught:
        dm.asarray(A).to_zarr(tmp_path / "b")
    assert caught[0].filename == __file__
    assert_same(zarr.open(tmp_path / "b")[:], A)


@pytest.mark.parametrize("axes", [(0, 1), (1, 0)])
def test_a_region_is_read_back_as_the_tensor_that_it_holds(tmp_path, axes):
    values = seq(500, 500)
    array = zarr.create_array(tmp_path, data=values, chunks=(200, 200))
    variable = SimpleNamespace(shape=(300, 300), dtype=values.dtype, storage=SimpleNamespace(chunks=(200, 200)))
    target = RegionTarget.create(variable, axes, array, (range(200, 500), range(300)), draft_id="")
    assert_same(target.read((range(5, 290), range(150, 300))), values[200:, :300].transpose(axes)[5:290, 150:])
