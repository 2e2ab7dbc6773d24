"""Scans and differences, against NumPy."""

import numpy as np
import pytest
import zarr
from arrays import assert_same, sample
from hypothesis import strategies as st
from places import Place
from plans import plan_within
from programs import for_any, machines
from test_following import SLOW_LINKS, in_tiles

import daskmap as dm
from daskmap.api.numpy.scans import forward_fill
from daskmap.kernels.operators import FILL
from daskmap.kernels.repetition import repeated
from daskmap.kernels.scan import Scan

UFUNCS = [np.add, np.maximum, np.minimum, np.fmax, np.fmin, np.logical_and, np.logical_or, np.logical_xor]
TWO = {"machine": dm.Machine(1, 2), "spread": True}


def made_by_workers(array):
    return dm.from_function(array.__getitem__, array.shape, array.dtype)


def with_nans(array):
    return np.where(sample(array.shape, seed=1) > 1, np.nan, array).astype(array.dtype)


def fill_by_loop(array, axis, limit=None):
    rows = np.moveaxis(array, axis, 0)
    filled = rows.copy()
    for distance in range(1, len(rows) if limit is None else limit + 1):
        filled[distance:] = np.where(np.isnan(filled[distance:]), rows[:-distance], filled[distance:])
    return np.moveaxis(filled, 0, axis)


@pytest.mark.parametrize(("shape", "axis"), [((1001,), 0), ((37, 20), 0), ((5, 41), 1)], ids=str)
def test_a_running_sum_is_spread(place, shape, axis):
    x = sample(shape)
    place.check(np.cumsum(dm.asarray(x), axis), np.cumsum(x, axis))


@for_any(
    st.lists(st.integers(0, 30), min_size=1, max_size=3), st.integers(0, 2), st.sampled_from(UFUNCS),
    st.sampled_from(["bool", "int8", "float32", "float64"]), machines(), st.floats(0.2, 1), quick=5, slow=25,
)  # fmt: skip
def test_scans_are_right_on_any_machine_and_within_any_budget(shape, axis, ufunc, dtype, machine, share):
    x = sample(tuple(shape), dtype)
    x = with_nans(x) if dtype == "float32" else x
    axis %= x.ndim
    place = Place(machine=machine)
    tensor = ufunc.accumulate(made_by_workers(x).T, axis)
    asked = max(int(share * dm.plan(tensor, into="client", **place.options).peak_bytes), 1)
    _, budget = plan_within(asked, tensor, into="client", **place.options)
    place.check(tensor, ufunc.accumulate(x.T, axis), spreads=False, memory=budget)


@pytest.mark.parametrize(
    "function",
    [
        np.cumsum,
        lambda x: np.cumsum(x[0, 0]),
        lambda x: np.cumsum(x[:1], 0, "complex64"),
        lambda x: np.cumsum(x * 1.5, 1, "int8"),
        lambda x: np.cumsum(x.astype("float16"), 0),
        lambda x: np.cumprod(x + 1j, 1),
        lambda x: np.nancumsum(np.where(x > 1, np.nan, x), 0),
        lambda x: np.nancumprod(np.where(x > 1, np.nan, x), 1),
        lambda x: np.cumulative_sum(x, axis=-1, include_initial=True),
        lambda x: np.cumulative_prod(x[0, :0], include_initial=True),
        lambda x: np.diff(x, 2, 0, prepend=0, append=x[:2]),
        lambda x: np.diff(x > 0),
        lambda x: np.diff(x, 9),
        lambda x: np.trapezoid(x, np.arange(9) ** 2, axis=0),
        lambda x: np.trapezoid(x, dx=0.5),
        lambda x: np.gradient(x, 2.0)[1],
        lambda x: np.gradient(x[:2], axis=0),
        lambda x: np.gradient(x, np.arange(9) ** 2, axis=0, edge_order=2),
        lambda x: np.ptp(x, 1),
        lambda x: np.average(x, 0, np.arange(9)),
        lambda x: np.average(x, (1, 0), np.arange(54).reshape(6, 9), keepdims=True),
        lambda x: np.average(x, 1, returned=True)[1],
        lambda x: np.nanvar(x, 0, None, None, correction=1),
    ],
)
def test_numpys_functions_give_numpys_results(function):
    x = sample((9, 6))
    assert_same(function(dm.asarray(x)).compute(**TWO), function(x))


@pytest.mark.parametrize("limit", [None, 0, 2])
def test_gaps_are_filled_forward(tiling, limit):
    x = with_nans(sample((300,)))
    x[:3] = x[100:180] = np.nan
    tiling.check(forward_fill(x, 0, limit), fill_by_loop(x, 0, limit))


def test_a_vector_larger_than_the_cluster_goes_from_zarr_to_zarr(cluster, tmp_path):
    x = sample((400_003,))
    zarr.create_array(tmp_path / "x.zarr", data=x, chunks=(10_000,))
    np.cumsum(dm.load(tmp_path / "x.zarr")).to_zarr(tmp_path / "y.zarr", memory=750_000, **cluster.options)
    assert_same(zarr.open_array(tmp_path / "y.zarr")[:], np.cumsum(x))


@pytest.mark.parametrize(
    "cuts", [(0, 512, 1024), (0, 256, 512, 768, 1024), (0, 3, 4, 9, 300, 700, 1021)], ids=["halves", "chunks", "uneven"]
)
def test_a_matrix_that_lies_cut_along_the_axis_is_scanned_where_it_lies(cuts):
    machine = dm.Machine(2, 1, **SLOW_LINKS)
    x = sample((cuts[-1], 64))
    tensor = in_tiles(x, (cuts, (0, 64)), [tile % 2 for tile in range(len(cuts) - 1)], machine)
    plan, run = Place(machine=machine).run([np.cumsum(tensor, 0)], spread=False)
    assert_same(run.results[0], np.cumsum(x, 0))
    assert plan.inter_node_bytes < x.nbytes / 5


def test_float32_sums_do_not_drift():
    x = np.full((50_000, 3), 287.3, "float32")
    exact = np.cumsum(x, 0, "float64")
    np.testing.assert_allclose(np.cumsum(dm.asarray(x), 0).compute(**TWO), exact, rtol=2e-7)


@pytest.mark.parametrize(
    ("operator", "given", "dtype"),
    [("add", "float32", "float32"), ("add", "bool", "int64"), ("add", "complex128", "complex128"),
     ("maximum", "float64", "float64"), ("logical_xor", "bool", "bool"), (FILL, "float32", "float32")],
)  # fmt: skip
def test_the_generated_loops_scan_any_axis_of_any_tile(operator, given, dtype):
    x = sample((3, 9, 2100), given)
    x = with_nans(x) if operator in ("maximum", FILL) else x
    total_dtype = np.dtype("float64" if (operator, dtype) == ("add", "float32") else dtype)
    for tile in (x, x.transpose(2, 0, 1), x[:, 1:, 2:21:2]):
        for axis in range(3):
            if operator == FILL:
                tile = tile[:20, :, :40]
                expected = fill_by_loop(tile, axis)
            else:
                expected = getattr(np, operator).accumulate(tile, axis, dtype)
            before, lead, rest = np.split(tile, [1, 2], axis)
            kernel = Scan(operator, axis, np.dtype(dtype), total_dtype)
            with repeated(1 << 20):
                assert_same(kernel((), tile), expected)
                assert_same(kernel((), rest, before.astype(total_dtype), lead), np.split(expected, [2], axis)[1])


def test_scans_run_under_jit_and_in_loops():
    x = sample((40,))
    twice = dm.jit(lambda t: dm.fori_loop(0, 2, lambda _, state: np.cumsum(state), t), **TWO)
    assert_same(np.asarray(twice(x)), np.cumsum(np.cumsum(x)))


def test_bad_arguments_are_refused():
    x = dm.ones((3, 4))
    with pytest.raises(np.exceptions.AxisError):
        np.cumsum(x, 2)
    with pytest.raises(ValueError, match="needs `axis`"):
        np.cumulative_sum(x)
    with pytest.raises(TypeError, match=r"subtract\.accumulate"):
        np.subtract.accumulate(x)
    with pytest.raises(ValueError, match="negative"):
        np.diff(x, -1)


@pytest.mark.gpu
def test_scans_run_on_a_gpu():
    import cupy

    x = sample((203,), "float32")
    gaps = with_nans(sample((13, 7)))
    sums, filled = dm.compute(np.cumsum(dm.asarray(cupy.asarray(x))), forward_fill(cupy.asarray(gaps), 0), **TWO)
    assert_same(cupy.asnumpy(sums), np.cumsum(x))
    assert_same(cupy.asnumpy(filled), fill_by_loop(gaps, 0))
