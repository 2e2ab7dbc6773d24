"""Sliding windows give NumPy's results, and are never built."""

import numpy as np
import pytest
import zarr
from arrays import assert_same, sample
from hypothesis import strategies as st
from numpy.lib.stride_tricks import sliding_window_view
from places import Place
from plans import plan_within, schedule_of
from programs import for_any, machines

import daskmap as dm

TWO = {"machine": dm.Machine(1, 2), "spread": True}


def made_by_workers(array):
    return dm.from_function(array.__getitem__, array.shape, array.dtype)


def rolling(x, width, axis=0, before=None, fill=0):
    """The windows that xarray makes: one for each element."""
    before = width // 2 if before is None else before
    widths = [(before, width - 1 - before) if each == axis else (0, 0) for each in range(x.ndim)]
    return sliding_window_view(np.pad(x, widths, constant_values=fill), width, axis)


def rolling_mean(x, width, axis=0):
    is_number = x == x
    total = rolling(np.where(is_number, x, 0), width, axis).sum(-1)
    count = rolling(is_number, width, axis, fill=False).sum(-1)
    return np.where(count > 2, total / np.maximum(count, 1), np.nan)


def with_nans(array):
    return np.where(sample(array.shape, seed=1) > 2, np.nan, array)


@pytest.mark.parametrize("shape", [(300,), (40, 30)], ids=str)
def test_a_moving_sum_is_spread(place, shape):
    x = sample(shape)
    place.check(sliding_window_view(dm.asarray(x), 9, 0).sum(-1), sliding_window_view(x, 9, 0).sum(-1))


@pytest.mark.parametrize(
    "function",
    [
        lambda x: sliding_window_view(x, (3, 2)),
        lambda x: sliding_window_view(x.T, (1, 4), (1, 0)).max((-1, -2)),
        lambda x: sliding_window_view(x, (3, 4), (0, 0)).sum(-1),
        lambda x: sliding_window_view(x, (3, 4)).sum((2, 3), keepdims=True),
        lambda x: sliding_window_view(x, (3, 4)).min(2),
        lambda x: sliding_window_view(x[None], (1, 20), (0, 1)).mean(-1),
        lambda x: sliding_window_view(x, 0, 1),
        lambda x: sliding_window_view(np.pad(x.T, 2, constant_values=7), (3, 5)).sum((2, 3)),
        lambda x: sliding_window_view(np.pad(x, 4), 3, 0).prod(-1),
        lambda x: sliding_window_view(np.pad(np.pad(x, ((1, 0), (0, 0))), 1, constant_values=2), (4, 4)).sum((2, 3)),
        lambda x: (rolling(x, 50) > 2).any(-1),
        lambda x: rolling(x.astype("float16"), 5).mean(-1),
        lambda x: np.nanstd(rolling(np.where(x > 2, np.nan, x), 7, fill=np.nan), -1),
        lambda x: np.exp(rolling(x, 4, 1) / 4).sum(-1),
        lambda x: rolling(x, 5)[1::3, 2:].sum(-1),
        lambda x: rolling(x, 3).max(-1)[:7:-4, 1],
        lambda x: rolling(x, 5)[..., 1],
        lambda x: rolling(x, 5).argmax(-1),
        lambda x: rolling(x, 5) @ np.arange(5),
    ],
)
def test_windows_give_numpys_results(function):
    x = sample((20, 9))
    assert_same(function(dm.asarray(x)).compute(**TWO), function(x))


@pytest.mark.parametrize("mode", ["full", "same", "valid"])
@pytest.mark.parametrize("function", [np.convolve, np.correlate])
def test_vectors_are_convolved(function, mode):
    for lengths in [(12, 4), (4, 12), (5, 9), (3, 1)]:
        a, v = (sample((length,), "complex128") for length in lengths)
        assert_same(function(dm.asarray(a), v, mode).compute(), function(a, v, mode))


def test_sums_of_any_width_keep_an_infinity_within_its_windows():
    x = sample((700,))
    x[650] = np.inf
    for width in [2, 8, 9, 31, 63, 64, 65, 365, 511, 600]:
        assert_same(sliding_window_view(dm.asarray(x), width).sum(-1).compute(), sliding_window_view(x, width).sum(-1))


PROGRAMS = [
    lambda x, width: sliding_window_view(x, min(width, len(x)), 0).sum(-1),
    lambda x, width: sliding_window_view(np.pad(x, width - 1), width, 0).max(-1),
    lambda x, width: rolling_mean(x - np.arange(len(x))[:, None], width),
    lambda x, width: rolling(rolling(x * 2, width, before=0).max(-1) + x, 3).sum(-1).sum(1),
    lambda x, width: (rolling(x + 1, width) @ np.arange(width)).sum(0),
    lambda x, width: sliding_window_view(x + 1, min(width, len(x)), 0).var(-1),
]


@for_any(
    st.sampled_from(PROGRAMS), st.integers(1, 300), st.integers(1, 12), st.integers(1, 12), machines(),
    st.floats(0.05, 1), quick=4, slow=25,
)  # fmt: skip
def test_windows_are_right_on_any_machine_and_within_any_budget(program, rows, columns, width, machine, share):
    x = sample((rows, columns))
    place = Place(machine=machine)
    tensor = program(made_by_workers(x), width)
    asked = max(int(share * dm.plan(tensor, into="client", **place.options).peak_bytes), 1)
    _, budget = plan_within(asked, tensor, into="client", **place.options)
    place.check(tensor, program(x, width), spreads=False, memory=budget)


@pytest.mark.parametrize("program", PROGRAMS[2:], ids=lambda program: str(PROGRAMS.index(program)))
def test_chains_widen_their_blocks_along_a_window(program):
    x = sample((3000, 2))
    place = Place(machine=dm.Machine(2, 2, cache_bytes=4096, memory_bandwidth=1e6, task_seconds=1e-7))
    plan, run = place.run([program(dm.asarray(x), 6)], memory=100_000)
    assert schedule_of(plan).chains
    assert_same(run.results[0], program(x, 6))


@pytest.mark.parametrize(
    "reduction",
    [
        lambda windows: windows.mean(-1),
        lambda windows: np.nanstd(windows, -1),
        lambda windows: windows @ np.arange(64.0),
        lambda windows: windows[::2].max(-1),
        lambda windows: np.where(np.isnan(windows), np.zeros_like(windows), windows).sum(-1),
    ],
)
def test_the_windowed_tensor_is_neither_held_nor_sent(reduction):
    x = dm.symbol((4000, 2000))
    plan = dm.plan(reduction(rolling(x, 64)), machine=dm.Machine(2, 2), memory=4 * x.nbytes)
    assert plan.inter_node_bytes + plan.intra_node_bytes < x.nbytes / 4


def smooth_anomalies(x, climatology):
    month = np.arange(len(x)) // 30 % 12
    return rolling_mean(x * 2 - climatology[month], 31)


@pytest.mark.slow
def test_a_rolling_mean_of_anomalies_streams_from_zarr(cluster, tmp_path):
    x = with_nans(sample((6000, 10, 12)))
    climatology = sample((12, 10, 12))
    zarr.create_array(tmp_path / "x.zarr", data=x, chunks=(20, 10, 12))
    smooth = smooth_anomalies(dm.load(tmp_path / "x.zarr"), dm.asarray(climatology))
    expected = smooth_anomalies(x, climatology)
    budget = x.nbytes // 16

    plan, run = cluster.run([smooth.mean((1, 2))], memory=budget)
    assert schedule_of(plan).chains
    assert_same(run.results[0], expected.mean((1, 2)))
    smooth.to_zarr(tmp_path / "y.zarr", memory=budget, **cluster.options)
    assert_same(zarr.open_array(tmp_path / "y.zarr")[:], expected)


def test_twenty_years_of_anomalies_go_from_zarr_to_zarr_with_nothing_spilled(tmp_path):
    zarr.create_array(tmp_path / "x.zarr", shape=(7300, 180, 360), dtype="float32", chunks=(30, 180, 360))
    smooth = smooth_anomalies(dm.load(tmp_path / "x.zarr"), dm.symbol((12, 180, 360), "float32"))
    plan = dm.plan(smooth, into=tmp_path / "y.zarr", machine=dm.Machine(1, 2), memory="230 MiB")
    assert len(schedule_of(plan).chains) == 1
    assert len(schedule_of(plan).stored) == 2


def test_windows_run_under_jit_and_in_loops():
    def smooth(x):
        return rolling(x * 2, 3).sum(-1)

    x = sample((40, 3))
    twice = dm.jit(lambda t: dm.fori_loop(0, 2, lambda _, state: smooth(state), t), **TWO)
    assert_same(np.asarray(twice(x)), smooth(smooth(x)))


@pytest.mark.parametrize(
    ("arguments", "message"), [((5, 0), "does not fit axis 0"), ((-1, 0), "does not fit"), ((2,), "a width for each")]
)
def test_a_window_that_does_not_fit_is_refused(arguments, message):
    with pytest.raises(ValueError, match=message):
        sliding_window_view(dm.ones((4, 4)), *arguments)


@pytest.mark.gpu
def test_windows_run_on_a_gpu():
    import cupy

    x = with_nans(sample((60, 4)))
    on_gpu = dm.asarray(cupy.asarray(x))
    mean, windows = dm.compute(rolling_mean(on_gpu, 11), rolling(on_gpu, 3)[::2], **TWO)
    assert_same(cupy.asnumpy(mean), rolling_mean(x, 11))
    assert_same(cupy.asnumpy(windows), rolling(x, 3)[::2])


@pytest.mark.gpu
def test_a_chain_with_halos_runs_on_a_gpu():
    import cupy

    x = with_nans(sample((600, 2)))
    machine = dm.Machine(1, 2, cache_bytes=4096, memory_bandwidth=1e6, task_seconds=1e-7)
    plan = dm.plan(rolling_mean(dm.asarray(cupy.asarray(x)) * 2, 5), into="client", machine=machine)
    assert schedule_of(plan).chains
    assert_same(cupy.asnumpy(plan.run().results[0]), rolling_mean(x * 2, 5))
