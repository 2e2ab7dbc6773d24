"""The positions of extremes, against NumPy's ties and NaNs."""

import random
import tracemalloc
from dataclasses import replace

import numpy as np
import pytest
from arrays import assert_same, sample
from chain_programs import forced_chains, random_chain
from hypothesis import strategies as st
from places import Place
from plans import plan_within
from programs import for_any, machines

import daskmap as dm
from daskmap.kernels.arg_reduction import FindExtreme
from daskmap.kernels.repetition import repeated

TWO = {"machine": dm.Machine(1, 2), "spread": True}
DTYPES = ["bool", "uint8", "int64", "float16", "float32", "float64", "complex64"]


def with_ties_and_nans(shape, dtype):
    x = sample(tuple(shape), dtype)
    if x.dtype.kind in "fc":
        x[np.random.default_rng(0).random(x.shape) < 0.03] = np.nan
    return x


@pytest.mark.parametrize("axis", [None, 0, 1])
def test_the_first_nan_or_tie_wins(place, axis):
    x = with_ties_and_nans((9, 40), "float64")
    place.check(np.argmin(dm.asarray(x).T, axis), np.argmin(x.T, axis))


@for_any(
    st.lists(st.integers(1, 20), max_size=3), st.none() | st.integers(0, 3), st.sampled_from([np.argmin, np.argmax]),
    st.sampled_from(DTYPES), st.booleans(), machines(), st.floats(0.2, 1), quick=8, slow=50,
)  # fmt: skip
def test_positions_are_right_on_any_machine_and_within_any_budget(shape, axis, find, dtype, keepdims, machine, share):
    x = with_ties_and_nans(shape, dtype)
    axis = axis if axis is None else axis % (x.ndim + 1)
    place = Place(machine=machine)
    tensor = find(dm.from_function(x.__getitem__, x.shape, x.dtype).T[None], axis, keepdims=keepdims)
    asked = max(int(share * dm.plan(tensor, into="client", **place.options).peak_bytes), 1)
    _, budget = plan_within(asked, tensor, into="client", **place.options)
    place.check(tensor, find(x.T[None], axis, keepdims=keepdims), spreads=False, memory=budget)


@pytest.mark.parametrize("dtype", ["bool", "int16", "float32", "complex128"])
def test_the_generated_loop_searches_outer_axes(dtype):
    x = with_ties_and_nans((5, 30, 37), dtype)
    for tile in (x, x.transpose(1, 2, 0), x[:, ::2, 3:]):
        for axis in range(3):
            with repeated(1 << 20):
                _, positions = FindExtreme("max", (axis,), (tile.shape[axis],))(tuple(map(range, tile.shape)), tile)
            assert_same(positions, tile.argmax(axis))


@pytest.mark.parametrize("find", [np.nanargmin, np.nanargmax])
def test_nans_can_be_skipped_unless_there_is_nothing_else(find):
    x = with_ties_and_nans((30, 8), "float32")
    assert_same(find(dm.asarray(x).T, 1, keepdims=True).compute(**TWO), find(x.T, 1, keepdims=True))
    assert_same(find(dm.asarray(x)).compute(**TWO), find(x))
    x[:, 3] = np.nan
    with pytest.raises(ValueError, match="All-NaN"):
        find(dm.asarray(x), 0).compute(**TWO)


def test_a_read_only_tile_is_searched_without_a_copy():
    x = sample((200, 500))
    x.flags.writeable = False
    tracemalloc.start()
    _, positions = FindExtreme("min", (1,), (500,))((range(200), range(500)), x)
    _, peak_bytes = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak_bytes < x.nbytes / 4
    assert_same(positions, x.argmin(1))


def test_only_the_searched_axis_needs_elements():
    assert_same(np.argmax(dm.ones((0, 3)), 1).compute(), np.zeros(0, "int64"))
    with pytest.raises(ValueError, match=r"axis 0 of shape \(0, 3\) is empty"):
        np.argmax(dm.ones((0, 3)))


def test_k_means_never_holds_the_distances(cluster):
    points = sample((20_000, 4))
    centres = sample((300, 4))
    distances = (centres**2).sum(1) - 2 * dm.asarray(points) @ centres.T
    plan, run = cluster.run([np.argmin(distances, 1)], memory="2 MiB")
    assert plan.peak_bytes < distances.nbytes / 20
    assert_same(run.results[0], np.argmin((centres**2).sum(1) - 2 * points @ centres.T, 1))


@pytest.mark.gpu
@pytest.mark.parametrize("axis", [None, 0])
def test_positions_are_found_on_a_gpu(axis):
    import cupy

    x = with_ties_and_nans((40, 3), "float32")
    found = np.argmax(dm.asarray(cupy.asarray(x)).T, axis).compute(**TWO)
    np.testing.assert_array_equal(cupy.asnumpy(found), np.argmax(x.T, axis))


@pytest.mark.parametrize("keepdims", [False, True])
@pytest.mark.parametrize("key", [np.s_[:, None], np.s_[None, 0, None]])
def test_a_search_along_a_new_axis_gives_zeros_that_later_steps_can_read(key, keepdims):
    def program(x):
        found = x.T[key].argmax(1, keepdims=keepdims)
        return [found, np.argsort(found, 0, stable=True), np.take_along_axis(x.T[key], found.reshape(-1, 1, 1)[:1], 1)]

    x = sample((6, 5))
    Place(machine=TWO["machine"]).check(program(dm.asarray(x)), program(x))


def test_no_chain_merges_positions_without_their_values():
    def only_positions(program):
        chain = random_chain(program, random.Random(1))
        return replace(chain, results=chain.results[1:])

    x = sample((20, 30))
    with forced_chains(only_positions):
        assert (dm.asarray(x) * 2).argmax().compute() == x.argmax()
