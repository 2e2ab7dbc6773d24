"""Distinct elements, membership, histograms and interpolation, beside NumPy's."""

import numpy as np
import pytest
from arrays import assert_same
from hypothesis import strategies as st
from places import Place, assert_results
from programs import for_any, machines
from sorting_cases import awkward

import daskmap as dm

FOUR = Place(machine=dm.Machine(2, 2))
ALL_FLAGS = {"return_index": True, "return_inverse": True, "return_counts": True}


def check_here(tensors, expected):
    assert_results(tensors, dm.compute(*tensors), expected)


@for_any(
    st.sampled_from([(40,), (6, 7), (300,), (1,), (0,), ()]),
    st.sampled_from(["int8", "float64", "bool", "uint64", "float32"]),
    st.booleans(), machines(),
    quick=3, slow=20,
)  # fmt: skip
def test_any_unique_matches_numpy(shape, dtype, equal_nan, machine):
    x = awkward(shape, dtype)
    tensors = list(np.unique(dm.asarray(x), **ALL_FLAGS, equal_nan=equal_nan))
    expected = np.unique(x, **ALL_FLAGS, equal_nan=equal_nan)
    Place(machine=machine).check(tensors, expected, spreads=x.size > 1, effort=0.1)


@pytest.mark.parametrize(
    "x", [[[np.nan, 1.0], [1.0, -0.5]], awkward((30,), "int64"), np.empty((0, 2)), 7.0, [1j, 2, 1j]], ids=np.shape
)
def test_the_array_apis_forms_have_named_fields(x):
    found, expected = np.unique_all(dm.asarray(x)), np.unique_all(x)
    assert found._fields == expected._fields
    check_here(found, expected)
    check_here(np.unique_counts(dm.asarray(x)), np.unique_counts(x))
    check_here(np.unique_inverse(dm.asarray(x)), np.unique_inverse(x))
    check_here([np.unique_values(dm.asarray(x))], [expected.values])


@pytest.mark.parametrize("axis", [0, -2])
def test_distinct_slices_are_found_along_an_axis(axis):
    x = np.random.default_rng(0).integers(0, 2, (9, 12, 1) if axis else (20, 2, 2))
    check_here(np.unique(dm.asarray(x), **ALL_FLAGS, axis=axis), np.unique(x, **ALL_FLAGS, axis=axis))


def test_unique_runs_once_for_its_shape(runs):
    values, *_ = np.unique(dm.asarray([3, 1, 3, 2]), **ALL_FLAGS)
    assert (values.shape, len(runs)) == ((3,), 1)


@pytest.mark.slow
def test_unique_and_isin_take_more_than_a_device_holds():
    x = np.random.default_rng(0).integers(0, 5000, 30_000)
    tensor = dm.from_function(x.__getitem__, x.shape, x.dtype)
    wanted = np.arange(4990, 5010)
    place = Place(machine=dm.Machine(2, 4))
    place.check(list(np.unique_counts(tensor)), np.unique_counts(x), memory=x.nbytes - 1, effort=0.2)
    place.check(np.isin(wanted, tensor), np.isin(wanted, x), memory=x.nbytes - 1, effort=0.2)


@pytest.mark.parametrize("among", [[3, -2.0, np.nan, np.inf, 3], [], [[1], [0]], 5], ids=str)
def test_membership_matches_numpy(among):
    x = awkward((6, 7))
    tensors = [np.isin(dm.asarray(x), among, invert=invert) for invert in (False, True)]
    FOUR.check([*tensors, dm.asarray(x) + 1], [np.isin(x, among), ~np.isin(x, among), x + 1])


def test_a_union_has_each_element_once():
    assert_same(np.union1d(dm.asarray([[3, 1]]), [2, 3]).compute(), np.array([1, 2, 3]))


@pytest.mark.parametrize("dtype", ["float64", "float32", "int16"])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"bins": 4, "range": (-2, 6)},
        {"bins": [-3, 0, 1, 8], "density": True},
        {"bins": 3, "weights": np.ones((8, 9)) / 4},
    ],
    ids=list,
)
def test_a_histogram_matches_numpy(options, dtype):
    x = np.random.default_rng(0).integers(-5, 9, (8, 9)).astype(dtype)
    check_here(np.histogram(dm.asarray(x), **options), np.histogram(x, **options))


def test_a_histogram_leaves_out_nans_and_widens_a_point():
    x = awkward((60,))
    FOUR.check(list(np.histogram(dm.asarray(x), 5, (-5, 5))), np.histogram(x, 5, (-5, 5)))
    check_here(np.histogram(dm.ones(4), 3), np.histogram(np.ones(4), 3))


@pytest.mark.parametrize("options", [{}, {"left": -7, "right": np.nan}, {"period": 7.5}], ids=list)
@pytest.mark.parametrize("values", [[1, 4, 2, 8], [1j, 2, 3, 4], [np.inf, np.inf, 0, np.nan]], ids=str)
def test_interpolation_matches_numpy(values, options):
    x = np.append(np.arange(-5, 7, 0.5), np.nan).reshape(5, 5)
    knots = [-3, 0, 1, 4]
    check_here([np.interp(dm.asarray(x), knots, values, **options)], [np.interp(x, knots, values, **options)])


def test_a_search_takes_the_order_of_an_unsorted_vector(place):
    x = awkward((24,))
    tensor = dm.asarray(x)
    place.check(np.searchsorted(tensor, x[::2], sorter=np.argsort(tensor)), np.searchsorted(np.sort(x), x[::2]))


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda t: np.unique(t, axis=0), TypeError, "slices of 40 elements"),
        (lambda t: np.unique(t, axis=2), IndexError, "out of bounds"),
        (lambda t: np.unique(dm.symbol(3)), ValueError, "shape of this result depends"),
        (lambda t: np.histogram(t, "auto"), TypeError, "to_dask"),
        (lambda t: np.histogram(t, [2, 1]), ValueError, "monotonically"),
        (lambda t: np.histogram(t, weights=t.T), ValueError, "weights has shape"),
        (lambda t: np.interp(t, [1, 2], [1]), ValueError, "one length"),
        (lambda t: np.interp(t, [1], [1], period=0), ValueError, "period"),
    ],
)
def test_bad_arguments_are_refused_at_the_call(call, error, message):
    with pytest.raises(error, match=message):
        call(dm.ones((3, 40)))
