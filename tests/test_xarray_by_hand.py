"""A Tensor that is wrapped by hand is no chunked array to xarray, as in release 0.2.0, until it is opted in."""

import inspect
import pickle

import dask.array
import numpy as np
import pytest
import xarray as xr
import zarr

import daskmap as dm

pytestmark = pytest.mark.filterwarnings("ignore:Consolidated metadata")

VALUES = np.arange(24.0).reshape(4, 6)
DIMS = ("t", "x")


def by_hand():
    return xr.DataArray(dm.asarray(VALUES) + 1, dims=DIMS)


def opted_in(array):
    return array.chunk(chunked_array_type="daskmap")


def beside_dask(array):
    return xr.Dataset({"a": array, "d": (DIMS, dask.array.from_array(VALUES, 2)), "b": array * 2})


@pytest.fixture(autouse=True)
def manager_in_use():
    """What it has made must not change other Tensors."""
    return opted_in(by_hand())


# As released


def test_as_released_apply_ufunc_passes_the_tensor():
    made = xr.apply_ufunc(np.sqrt, by_hand())
    assert isinstance(made.data, dm.Tensor)
    assert (made.values == np.sqrt(VALUES + 1)).all()


@pytest.mark.parametrize("method", ["compute", "load", "persist"])
def test_as_released_xarray_runs_only_the_dask_arrays(method):
    made = getattr(beside_dask(by_hand()), method)()
    assert "lazy" in repr(made.a.data)
    assert isinstance(made.d.data, dask.array.Array if method == "persist" else np.ndarray)
    assert (made.a.data.compute() == VALUES + 1).all()


def test_as_released_it_has_no_chunks():
    array = by_hand()
    assert array.chunks is None and not array.chunksizes and not array.to_dataset(name="a").chunks
    assert inspect.getattr_static(array.data, "chunks", None) is None  # As protocols look, from Python 3.12 on.
    assert isinstance(array.chunk(t=2).data, dask.array.Array)


@pytest.mark.parametrize("engine", ["netcdf4", "h5netcdf", "scipy"])
def test_as_released_netcdf_is_written_beside_dask_arrays(tmp_path, engine):
    beside_dask(by_hand()).to_netcdf(tmp_path / "a.nc", engine=engine)
    xr.testing.assert_equal(xr.load_dataset(tmp_path / "a.nc"), beside_dask(by_hand().as_numpy()))


# Writing


def test_zarr_is_written_by_one_run(tmp_path, runs):
    zarr.create_array(tmp_path / "in.zarr", data=VALUES)
    tensor = dm.load(tmp_path / "in.zarr") + 1
    dataset = xr.Dataset({"a": (DIMS, tensor), "b": (DIMS, -tensor)})
    encoding = {"a": {"chunks": (1, 4)}, "b": {"dtype": "i2", "scale_factor": 0.5, "_FillValue": -99}}
    for store in (tmp_path / "o.zarr", zarr.storage.MemoryStore()):
        runs.clear()
        dataset.to_zarr(store, mode="w", encoding=encoding)
        assert len(runs) == 1
        xr.testing.assert_equal(xr.open_zarr(store), dataset.as_numpy())
    assert not hasattr(tensor, "chunks")


def test_a_persisted_tensor_is_written(tmp_path, cluster):
    dataset = xr.Dataset({"a": (DIMS, by_hand().data.persist(**cluster.options))})
    dataset.to_zarr(tmp_path / "a")
    dataset.to_netcdf(tmp_path / "a.nc")
    opted_in(dataset).chunk(t=2).to_zarr(tmp_path / "b")
    for name, engine in [("a", "zarr"), ("a.nc", "netcdf4"), ("b", "zarr")]:
        assert (xr.load_dataarray(tmp_path / name, engine=engine) == VALUES + 1).all()


def test_zarr_is_written_beside_dask_arrays(tmp_path, runs):
    beside_dask(by_hand()).to_zarr(tmp_path / "a", encoding={"a": {"chunks": (1, 4)}})
    assert len(runs) == 1
    xr.testing.assert_equal(xr.open_zarr(tmp_path / "a"), beside_dask(by_hand().as_numpy()))


@pytest.mark.parametrize("engine", ["netcdf4", "h5netcdf", "scipy"])
def test_netcdf_takes_one_run_for_each_variable(tmp_path, runs, engine):
    dataset = xr.Dataset({"a": by_hand(), "b": by_hand().sum()})
    unlimited = [] if engine == "scipy" else ["t"]  # SciPy cannot write a scalar beside records, even from NumPy.
    dataset.to_netcdf(tmp_path / "a.nc", engine=engine, unlimited_dims=unlimited)
    assert len(runs) == 2
    xr.testing.assert_equal(xr.load_dataset(tmp_path / "a.nc"), dataset.as_numpy())


def test_netcdf_takes_a_variable_too_large_for_the_client(tmp_path, monkeypatch):
    def refuse(needed, remedy):
        raise dm.DoesNotFit(remedy)

    with monkeypatch.context() as patch:
        patch.setattr("daskmap.api.driver.check_client_memory", refuse)
        by_hand().to_netcdf(tmp_path / "a.nc")
    assert (xr.load_dataarray(tmp_path / "a.nc") == VALUES + 1).all()


# Opting in


def test_opting_in_leaves_the_original_alone():
    array = by_hand()
    chunked = opted_in(array)
    assert isinstance((chunked + array).compute().data, np.ndarray)
    assert isinstance((array + 1).compute().data, dm.Tensor)
    results = dm.persist(array.data, chunked.data)
    assert [hasattr(each, "chunks") for each in results] == [False, True]
    assert (np.array(dm.compute(*results)) == VALUES + 1).all()


def assigned(target, value):
    target[...] = value
    return target


def converted_at_each_step(tensor):
    for _ in range(10):
        tensor = tensor / 2
        float(tensor.sum())
    return tensor


DESCENDANTS = {
    "slice": lambda t: t[1:2, 2:4],
    "einsum": lambda t: np.einsum("ij,kj,kl->il", t, t, t),
    "sort": lambda t: np.sort(t),
    "like": lambda t: np.zeros_like(t),
    "persist": lambda t: t.persist(),
    "jit": lambda t: dm.jit(lambda x: x + 1)(t),
    "closure of jit": lambda t: dm.jit(lambda x: x + t)(1.0),
    "loop": lambda t: dm.fori_loop(0, 2, lambda i, state: state + t, dm.zeros(t.shape)),
    "assigned from": lambda t: assigned(dm.zeros(t.shape), t),
    "assigned into": lambda t: assigned(t.copy(), 1),
    "pickle": lambda t: pickle.loads(pickle.dumps(t)),
    "cut history": converted_at_each_step,
}


@pytest.mark.parametrize("name", DESCENDANTS)
def test_descendants_keep_their_kind(name):
    array = by_hand()
    chunked = DESCENDANTS[name](opted_in(array).data)
    plain = DESCENDANTS[name](array.data)
    assert hasattr(chunked, "chunks") and hasattr(chunked + 1, "chunks")
    assert not hasattr(plain, "chunks") and not hasattr(plain + 1, "chunks")
    assert (chunked.compute() == plain.compute()).all()
