"""Sorts, searches and quantiles, beside NumPy's."""

import warnings

import dask
import ml_dtypes
import numpy as np
import pytest
from arrays import assert_same
from hypothesis import strategies as st
from places import Place, assert_as_planned, assert_results, slow_unless
from plans import labels_of
from programs import for_any, machines
from sorting_cases import awkward
from targets import needs_gpu

import daskmap as dm
from daskmap.api.tensor import view_of
from daskmap.kernels import columnsort, sorting
from daskmap.kernels.transfer import to_device
from daskmap.ops.columnsort import Columnsort

DTYPES = ["float64", "int64", "complex128", "float32", "uint64", "float16", "bool", "int8", "complex64"]
METHODS = [
    "linear", "lower", "higher", "nearest", "midpoint", "inverted_cdf", "averaged_inverted_cdf", "closest_observation",
    "interpolated_inverted_cdf", "hazen", "weibull", "median_unbiased", "normal_unbiased",
]  # fmt: skip
FOUR = Place(machine=dm.Machine(2, 2))
SHAPES = st.sampled_from([(7, 6), (300,), (5, 4, 6), (2, 411), (277, 1, 2), (1, 9), (3, 0), (1,)])


def made_on_workers(x):
    return dm.from_function(x.__getitem__, x.shape, x.dtype)


def check_on(machine, tensors, expected):
    plan = dm.plan(*tensors, into="client", machine=machine, spread=True, effort=0.2)
    run = plan.run()
    assert_as_planned(plan, run)
    assert_results(tensors, run.results, expected)


def quietly(function, *arguments, **options):
    with warnings.catch_warnings(action="ignore"):
        return function(*arguments, **options)


@for_any(SHAPES, st.sampled_from(DTYPES), st.sampled_from([0, -1, None]), st.booleans(), machines(), quick=8, slow=40)
def test_any_sort_matches_numpy(shape, dtype, axis, is_transposed, machine):
    x = awkward(shape, dtype)
    tensor = dm.asarray(x).T if is_transposed else dm.asarray(x)
    x = x.T if is_transposed else x
    tensors = [np.sort(tensor, axis), np.argsort(tensor, axis)]
    check_on(machine, tensors, [np.sort(x, axis), np.argsort(x, axis, stable=True)])


ORDERS = {
    "ascending": lambda n: np.arange(n),
    "descending": lambda n: -np.arange(n),
    "equal": lambda n: np.zeros(n, int),
    "rare zeros": lambda n: np.arange(n) % (n // 7) > 0,
    "shuffled": lambda n: np.random.default_rng(0).permutation(n),
}


@pytest.mark.parametrize("order", ORDERS)
def test_columnsort_assumes_nothing_of_the_data(order, monkeypatch):
    """Threads give many narrow windows, each of which has only its margin to rely on."""
    monkeypatch.setattr(columnsort, "threads_for", lambda size: 40)
    monkeypatch.setattr(columnsort, "_MIN_MARGINS_PER_THREAD", 0.25)
    monkeypatch.setattr(
        columnsort, "parallel_for", lambda work, count, _: [work(slice(n, n + 5)) for n in range(0, count, 5)]
    )
    x = ORDERS[order](603)
    values, positions = (Columnsort(x.size, 7, (x.dtype,), each).apply([view_of(x)], 0) for each in (False, True))
    tensors = [dm.Tensor(values), dm.Tensor(positions)]
    assert_results(tensors, dm.compute(*tensors), [np.sort(x), np.argsort(x, stable=True)])


def test_threads_share_the_lanes_and_the_windows(monkeypatch):
    for module in (sorting, columnsort):
        monkeypatch.setattr(module, "threads_for", lambda size: 3)
    x = awkward((5, 4000))
    edges = np.arange(-5.0, 5)
    tensors = [np.sort(dm.asarray(x)), np.argsort(dm.asarray(x)), np.searchsorted(dm.asarray(edges), x)]
    assert_results(tensors, dm.compute(*tensors), [np.sort(x), np.argsort(x, stable=True), np.searchsorted(edges, x)])
    long = Columnsort(x.size, 4, (x.dtype,), gives_positions=False).apply([view_of(x.ravel())], 0)
    assert_same(dm.Tensor(long).compute(), np.sort(x, None))


def test_lanes_are_sorted_along_either_axis(place):
    x = awkward((12, 10))
    place.check([np.sort(dm.asarray(x), 0), np.argsort(dm.asarray(x))], [np.sort(x, 0), np.argsort(x, stable=True)])


def test_an_axis_that_no_device_can_sort_is_sorted_on_real_workers(cluster):
    x = np.random.default_rng(0).random(100_003)
    cluster.check(np.sort(made_on_workers(x)), np.sort(x), memory=x.nbytes * 5 // 4)


@pytest.mark.parametrize("name", slow_unless(["sort", "median", "nanmedian"], ["sort"]))
def test_an_axis_may_be_longer_than_a_device(name):
    function = getattr(np, name)
    x = np.random.default_rng(0).random(100_000)
    machine = dm.Machine(2, 4)
    Place(machine=machine).check(function(made_on_workers(x)), function(x), memory=x.nbytes - 1, effort=0.2)


@pytest.mark.slow
@pytest.mark.parametrize("function", [np.sort, np.argsort])
def test_an_axis_longer_than_the_cluster_passes_through_scratch(function, tmp_path):
    x = np.random.default_rng(0).random(120_000)
    with dask.config.set({"daskmap.scratch": str(tmp_path / "scratch")}):
        result = function(made_on_workers(x))
        result.to_zarr(tmp_path / "out.zarr", machine=dm.Machine(1, 1), memory=x.nbytes - 1)
    assert_same(dm.load(tmp_path / "out.zarr").compute(), function(x))


def test_a_lane_that_fits_one_device_takes_one_step():
    plan = dm.plan(np.sort(dm.symbol((64, 100_000))), machine=dm.Machine(2, 2))
    assert labels_of(plan) == ["sort"]


def test_a_descending_order_is_stable_too():
    x = awkward((6, 20), "int8").astype(int)
    FOUR.check(
        [dm.sort(x, descending=True), dm.argsort(x, descending=True)], [-np.sort(-x), np.argsort(-x, stable=True)]
    )


@pytest.mark.parametrize("dtype", [ml_dtypes.bfloat16, np.longdouble])
def test_rare_dtypes_sort_with_nans_last(dtype):
    x = awkward((300,))
    tensor = dm.asarray(x.astype(dtype))
    values, order = dm.compute(np.sort(tensor), np.argsort(tensor), **FOUR.options)
    assert values.dtype == dtype
    assert_same(values.astype(float), np.sort(x))
    assert_same(order, np.argsort(x, stable=True))


@pytest.mark.parametrize("shape", [(5, 30), (400,)])
def test_several_keys_break_ties_in_turn(shape):
    keys = [awkward(shape, dtype, seed) for seed, dtype in enumerate(["float32", "int8", "bool"])]
    FOUR.check(np.lexsort(tuple(map(dm.asarray, keys))), np.lexsort(keys))


def test_a_partition_has_its_elements_in_place():
    x = np.random.default_rng(0).random((4, 9))
    tensor = dm.asarray(x)
    FOUR.check(
        [np.partition(tensor, 3)[:, 3], np.argpartition(tensor, -2)[:, -2]], [np.sort(x)[:, 3], np.argsort(x)[:, -2]]
    )


def test_sorts_work_under_jit_in_loops_and_behind_slices():
    x = awkward((300,), "int8").astype(int)
    assert_same(dm.jit(lambda t: np.argsort(t * 2), **FOUR.options)(x).compute(), np.argsort(x, stable=True))
    looped = dm.fori_loop(0, 2, lambda _, t: np.sort(-t), dm.asarray(x))
    FOUR.check([looped, np.sort((dm.asarray(x) + 1)[3:])[:5]], [np.sort(x), np.sort(x[3:] + 1)[:5]], effort=0.2)


@pytest.mark.parametrize("length", [30, 300])
@pytest.mark.parametrize(
    "function",
    [
        np.sort,
        np.argsort,
        np.median,
        np.nanmedian,
        np.fft.rfft,
        lambda a, axis: np.searchsorted(np.arange(300) / 300, a),
    ],
)
def test_a_slice_of_the_lanes_reads_only_those(function, length):
    x = np.random.default_rng(0).random((length, 900, 4))
    asked = []
    tensor = dm.from_function(lambda box: asked.append(x[box].size) or x[box], x.shape, x.dtype)
    key = (..., slice(8, 2, -2), 1)
    assert_same(function(tensor, axis=0)[key].compute(), function(x, axis=0)[key])
    assert sum(asked) <= length * 5


AXES = st.sampled_from([0, None, -1, (0, -1), ()])
PROBABILITIES = st.sampled_from([0.3, [0.0, 0.25, 0.5, 1.0], 1, [[0.1, 0.9], [0.5, 0.75]]])
REAL_DTYPES = st.sampled_from(["float64", "float32", "int32"])


def with_some_nans(shape, dtype):
    rng = np.random.default_rng(0)
    x = rng.integers(-20, 20, shape).astype(dtype)
    if x.dtype.kind == "f" and x.size > 1:
        x[rng.random(shape) < 0.1] = np.nan
        x[..., :1] = np.nan
    return x


@for_any(
    st.sampled_from([(7, 8), (5, 4, 6), (2, 300), (20, 1, 16), (1, 9)]),
    REAL_DTYPES, AXES, PROBABILITIES, st.sampled_from(METHODS), st.booleans(), st.booleans(), machines(),
    quick=5, slow=30,
)  # fmt: skip
def test_any_quantile_matches_numpy(shape, dtype, axis, q, method, keepdims, skips_nans, machine):
    x = with_some_nans(shape, dtype)
    quantile, median = (np.nanquantile, np.nanmedian) if skips_nans else (np.quantile, np.median)
    # Along several axes, NumPy's nanquantile misplaces the axes of a matrix of probabilities.
    q = np.ravel(q) if skips_nans and np.ndim(q) > 1 else q

    def both(a):
        return [quantile(a, q, axis, method=method, keepdims=keepdims), median(a, axis, keepdims=keepdims)]

    check_on(machine, both(dm.asarray(x)), quietly(both, x))


@pytest.mark.parametrize("method", METHODS)
def test_each_method_matches_numpy_at_any_count(method):
    x = np.random.default_rng(0).random((12, 12))
    x[np.triu_indices(12)] = np.nan
    q = np.linspace(0, 100, 21)
    expected = quietly(np.nanpercentile, x, q, 1, method=method)
    assert_same(np.nanpercentile(dm.asarray(x), q, 1, method=method).compute(), expected)
    assert_same(np.percentile(dm.asarray(x[-1, :-1]), dm.asarray(q), method=method).compute(), expected[:, -1])


def test_quantiles_of_several_axes_run_on_workers(place):
    x = with_some_nans((6, 9, 5), "float32")
    tensor = dm.asarray(x)
    expected = [np.nanquantile(x, [0.1, 0.5], (0, 2)), np.median(x, 0)]
    place.check([np.nanquantile(tensor, [0.1, 0.5], (0, 2)), np.median(tensor, 0)], expected)


def test_a_median_over_time_streams_what_no_device_holds():
    x = np.random.default_rng(0).random((50, 40, 100))
    FOUR.check(np.nanmedian(made_on_workers(x) * 2, axis=0), np.median(x * 2, axis=0), memory=x.nbytes // 16)


@pytest.mark.parametrize(
    "x", [[1e308, 1e308], [np.inf, 1, np.inf], np.ones((2, 0)), [True, False], [1j, 2, 3], 4.0], ids=str
)
def test_medians_at_the_edges(x):
    expected = 1e308 if np.shape(x) == (2,) and x[0] == 1e308 else quietly(np.median, x)
    assert_same(np.median(dm.asarray(x)).compute(), expected)


@pytest.mark.parametrize("side", ["left", "right"])
@pytest.mark.parametrize("dtype", ["float32", "complex128", "uint64"])
def test_a_search_matches_numpy(side, dtype):
    vector = np.sort(awkward((40,), dtype))
    x = awkward((6, 7), dtype, seed=3)
    FOUR.check(np.searchsorted(dm.asarray(vector), dm.asarray(x).T, side), np.searchsorted(vector, x.T, side))


def test_a_vector_longer_than_a_device_is_searched(cluster):
    vector = np.arange(100_000.0) // 3
    x = np.array([-1, 0, 7.5, 20_000, np.nan])
    cluster.check(
        np.searchsorted(made_on_workers(vector), x, "right"), vector.searchsorted(x, "right"), memory="100 kB"
    )


@pytest.mark.parametrize("right", [False, True])
@pytest.mark.parametrize("bins", [[-3, 0, 0, 4.5], [5, 1, -2], [2]])
def test_bins_may_ascend_or_descend(bins, right):
    x = awkward((30,))
    tensors = [np.digitize(dm.asarray(x), each, right) for each in (bins, dm.asarray(bins))]
    assert_results(tensors, dm.compute(*tensors), [np.digitize(x, bins, right)] * 2)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda t: np.sort(t, axis=2), IndexError, "out of bounds"),
        (lambda t: np.sort(t, kind="bogus"), ValueError, "kind"),
        (lambda t: np.partition(t, 4), ValueError, "kth=4"),
        (lambda t: np.lexsort((t, t.T)), ValueError, "one shape"),
        (lambda t: np.quantile(t, 1.5), ValueError, "range"),
        (lambda t: np.percentile(t, 50, method="bogus"), ValueError, "valid method"),
        (lambda t: np.quantile(t * 1j, 0.5), TypeError, "real numbers"),
        (lambda t: np.quantile(t, 0.5, weights=t), TypeError, "to_dask"),
        (lambda t: np.searchsorted(t, 1), ValueError, "vector"),
        (lambda t: np.searchsorted(t[0], 1, "middle"), ValueError, "side"),
        (lambda t: np.digitize(t, [1, 3, 2]), ValueError, "monotonic"),
    ],
)
def test_bad_arguments_are_refused_at_the_call(call, error, message):
    with pytest.raises(error, match=message):
        call(dm.ones((3, 4)))


@pytest.mark.gpu
@needs_gpu
@pytest.mark.parametrize(("shape", "dtype"), [((6, 9), "float16"), ((333,), "float32"), ((333,), "complex128")])
def test_sorts_run_on_a_gpu(shape, dtype):
    x = awkward(shape, dtype)

    def functions(a):
        found = np.searchsorted(np.sort(a, None), a)
        return [np.sort(a, 0), np.argsort(a, 0, stable=True), np.nanmedian(a.real, 0), found]

    tensors = functions(dm.asarray(to_device(x, gpu=True)))
    assert_results(tensors, dm.compute(*tensors, machine=dm.Machine(1, 2), spread=True), quietly(functions, x))


@pytest.mark.gpu
@needs_gpu
@pytest.mark.parametrize("side", ["left", "right"])
@pytest.mark.parametrize("dtype", ["float32", "complex64"])
def test_a_gpu_searches_among_nans_and_denormals(dtype, side):
    x = awkward(200, dtype)
    x[:3] = [1e-44, 2e-44, -1e-44]
    found = np.searchsorted(dm.asarray(to_device(np.sort(x), gpu=True)), dm.asarray(to_device(x, gpu=True)), side)
    assert_results([found], dm.compute(found), [np.searchsorted(np.sort(x), x, side)])
