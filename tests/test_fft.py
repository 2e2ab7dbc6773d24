"""Fourier transforms, beside NumPy's."""

import dask
import numpy as np
import pytest
from arrays import assert_same, sample
from hypothesis import strategies as st
from places import Place, assert_as_planned, slow_unless
from plans import labels_of, tasks_of
from programs import for_any, machines
from targets import needs_gpu

import daskmap as dm
from benchmarks.regimes import FREE
from daskmap.kernels.assembly import Assembly
from daskmap.kernels.fft import cpu
from daskmap.kernels.fft.factors import Chirp, MakeWeights
from daskmap.kernels.threads import limit_threads
from daskmap.kernels.transfer import to_device

ONE_AXIS = ["fft", "ifft", "rfft", "irfft", "hfft", "ihfft"]
MANY_AXES = ["fftn", "ifftn", "rfftn", "irfftn"]
TAKE_REAL_NUMBERS = {"rfft", "ihfft", "rfftn"}
NORMS = st.sampled_from([None, "ortho", "forward", "backward"])
DTYPES = st.sampled_from(["complex128", "float64", "float32", "complex64", "int16", "bool"])
FOUR = Place(machine=dm.Machine(2, 2))


def operand_for(name, shape, dtype="complex128"):
    x = sample(shape, dtype)
    return x.real.copy() if name in TAKE_REAL_NUMBERS else x


def made_on_workers(x):
    return dm.from_function(x.__getitem__, x.shape, x.dtype)


@st.composite
def calls(draw):
    name = draw(st.sampled_from(MANY_AXES + ONE_AXIS))
    shape = draw(st.lists(st.sampled_from([9, 8, 12, 5, 2, 1]), min_size=1, max_size=4))
    x = operand_for(name, shape, draw(DTYPES))
    axis = st.integers(-len(shape), len(shape) - 1)
    length = st.sampled_from([8, 7, 13, 2, 1])
    if name in ONE_AXIS:
        options = {"axis": draw(axis), "n": draw(length)}
    else:
        axes = draw(st.lists(axis, min_size=1, max_size=3))
        options = {"axes": axes, "s": draw(st.lists(length | st.just(-1), min_size=len(axes), max_size=len(axes)))}
    if min(shape) > 1 and draw(st.booleans()):
        del options["n" if name in ONE_AXIS else "s"]
    return name, x, draw(st.permutations(range(len(shape)))), options | {"norm": draw(NORMS)}


@for_any(calls(), machines(), quick=15, slow=80)
def test_any_transform_matches_numpy(call, machine):
    name, x, order, options = call
    function = getattr(np.fft, name)
    tensor = function(dm.asarray(x).transpose(order), **options)
    plan = dm.plan(tensor, into="client", machine=machine, spread=True)
    run = plan.run()
    assert_as_planned(plan, run)
    assert_same(run.results[0], function(x.transpose(order), **options))


def test_a_volume_goes_to_its_spectrum_and_back(place):
    x = sample((12, 10, 14))
    spectrum = dm.fft.rfftn(x)
    place.check([spectrum, dm.fft.irfftn(spectrum * 2)], [np.fft.rfftn(x), 2 * x])


LONG = [(name, length) for name in ONE_AXIS for length in (6000, 6007, 2 * 3001)]


@pytest.mark.parametrize("case", slow_unless(LONG, [("fft", 6000), ("rfft", 6007), ("irfft", 6000)]))
def test_an_axis_may_be_longer_than_a_device(case):
    name, length = case
    x = operand_for(name, (length - 5,))
    options = {"n": length, "norm": {"fft": None, "ifft": None, "rfft": "ortho"}.get(name, "forward")}
    memory = x.size * 16 * (1 if length == 6000 else 3) - 1
    tensor = getattr(dm.fft, name)(made_on_workers(x), **options)
    Place(machine=dm.Machine(2, 4)).check(tensor, getattr(np.fft, name)(x, **options), memory=memory, effort=0.2)


@pytest.mark.slow
@pytest.mark.parametrize(("name", "length"), [("fft", 3 << 20), ("irfft", 1_100_009)])
def test_a_long_axis_is_as_accurate_as_a_short_one(name, length):
    """These tiles are large enough for generated kernels to make the factors."""
    x = np.random.default_rng(0).standard_normal(2 * length).view(complex)
    tensor = getattr(dm.fft, name)(x, length)
    plan = dm.plan(tensor, into="client", machine=dm.Machine(1, 2), spread=True, effort=0.2)
    expected = getattr(np.fft, name)(x, length)
    assert "fold" in labels_of(plan)
    assert np.linalg.norm(plan.run().results[0] - expected) < 2e-15 * np.linalg.norm(expected)


def test_a_long_axis_is_cut_on_real_workers(cluster):
    x = sample((3, 4096), "complex64")
    cluster.check(dm.fft.fft2(made_on_workers(x)), np.fft.fft2(x), memory="120 kB")


@pytest.mark.slow
def test_a_transform_larger_than_the_cluster_passes_through_scratch(tmp_path):
    x = sample((1 << 14,), "complex128")
    with dask.config.set({"daskmap.scratch": str(tmp_path / "scratch")}):
        dm.fft.fft(made_on_workers(x)).to_zarr(tmp_path / "out.zarr", machine=dm.Machine(1, 1), memory=x.nbytes - 1)
    assert_same(dm.load(tmp_path / "out.zarr").compute(), np.fft.fft(x))


@pytest.mark.parametrize(("devices", "steps"), [(1, 1), (2, 2), (256, 3)])
def test_a_volume_takes_as_few_steps_as_keep_the_devices_busy(devices, steps):
    machine = dm.Machine(1, devices, flop_rate=1e9, **FREE)
    assert labels_of(dm.plan(dm.fft.fftn(dm.symbol((32, 32, 32), "complex128")), machine=machine)) == ["fft"] * steps


def test_a_program_too_long_for_trials_still_spreads_its_transforms():
    volume = dm.symbol((1024,) * 3, "complex64")
    plan = dm.plan(dm.fft.fftn(volume), machine=dm.Machine(1, 8), memory="400 GB", effort=0.001)
    assert labels_of(plan) == ["fft", "fft"]


@pytest.mark.parametrize("axis", [0, 1, 2])
def test_slabs_follow_how_the_operand_lies_and_cross_once(cluster, axis):
    x = sample((16, 16, 16), "complex128")
    tensor = dm.asarray(x)
    whole_axes = [each for each in range(3) if each != axis]
    (resident,) = dm.persist(tensor, used_in=dm.fft.fftn(tensor, axes=whole_axes), **cluster.options)
    run = cluster.check(dm.fft.fftn(resident), np.fft.fftn(x))
    assert run.inter_node_bytes + run.intra_node_bytes == x.nbytes * 3 // 4


@pytest.mark.parametrize("name", MANY_AXES)
@pytest.mark.parametrize("options", [{}, {"axes": (2, 0), "s": (40, 19)}, {"axes": (1,)}], ids=str)
def test_a_large_tile_is_transformed_in_blocks_by_threads(name, options, monkeypatch):
    monkeypatch.setattr(cpu, "_BLOCK_BYTES", 1 << 12)
    monkeypatch.setattr(cpu, "_MAX_PASS_BYTES", 1 << 14)
    monkeypatch.setattr(cpu, "threads_for", lambda size: 3)
    x = operand_for(name, (13, 22, 32))
    kept = x.copy()
    with limit_threads(1):
        assert_same(getattr(dm.fft, name)(x, **options).compute(), getattr(np.fft, name)(x, **options))
    assert (x == kept).all()


def test_slabs_travel_without_a_copy_and_are_transformed_where_they_are_joined(monkeypatch):
    monkeypatch.setattr(cpu, "_BLOCK_BYTES", 1 << 10)
    passes = []
    in_blocks = cpu._transform_in_blocks
    monkeypatch.setattr(cpu, "_transform_in_blocks", lambda *given: passes.append(given) or in_blocks(*given))
    x = sample((8, 8, 8), "complex128")
    plan, run = Place(machine=dm.Machine(1, 2)).run([dm.fft.fftn(x)])
    assert_same(run.results[0], np.fft.fftn(x))
    assert [source is target for _, source, target in passes] == [False, False, True, True]
    sent = [task.work for task in tasks_of(plan) if isinstance(task.work, Assembly)]
    made = passes[0][2]
    assert [piece([made], False).flags.c_contiguous for piece in sent] == [True, True]


def test_a_chirp_is_accurate_where_squares_overflow():
    length = 2**43 - 57
    positions = range(length - 50, length)
    chirp = MakeWeights(Chirp(length, 2 * length, -1), np.dtype(complex))((positions,), np.empty(1))
    assert_same(chirp, np.exp([-1j * np.pi * (n * n % (2 * length)) / length for n in positions]))


@pytest.mark.parametrize("dtype", ["float16", "float32", "longdouble", "uint8"])
def test_dtypes_are_numpys(dtype):
    x = sample((4, 6), dtype)
    for name in [*ONE_AXIS, "fft2", "ifft2", "rfft2", "irfft2"]:
        result, expected = getattr(dm.fft, name)(x).compute(), getattr(np.fft, name)(x)
        assert result.dtype == expected.dtype
        np.testing.assert_allclose(result, expected, atol=0.02 if dtype == "float16" else 1e-5)


@pytest.mark.slow
def test_transforms_work_under_jit_in_loops_and_behind_slices():
    x = sample((20, 18), "complex128")
    smooth = dm.jit(lambda t: dm.fft.ifft2(dm.fft.fft2(t) / 2), **FOUR.options)
    assert_same(smooth(x).compute(), x / 2)
    looped = dm.fori_loop(0, 2, lambda _, t: dm.fft.fft2(t, norm="ortho"), dm.asarray(x))
    twice = np.fft.fft2(np.fft.fft2(x)) / x.size
    sliced = dm.fft.fft2((dm.asarray(x) + 1)[1:])[2:5]
    FOUR.check([looped, sliced], [twice, np.fft.fft2(x[1:] + 1)[2:5]])


def test_a_saved_plan_keeps_its_algorithm():
    x = sample((1200,))
    saved = dm.plan(dm.fft.fft(x), into="client", **FOUR.options).to_json()
    run = dm.Plan.from_json(saved, dm.fft.fft(x)).run()
    assert run.devices_used == 4
    assert_same(run.results[0], np.fft.fft(x))


@pytest.mark.parametrize("n", [1, 6, 7])
def test_frequencies_and_shifts_are_numpys(n):
    x = sample((n, 4, 5))
    tensors = [dm.fft.fftfreq(n, 0.3), dm.fft.rfftfreq(n, dtype="f4"), dm.fft.fftshift(x), dm.fft.ifftshift(x, (0, -1))]
    expected = [
        np.fft.fftfreq(n, 0.3),
        np.fft.rfftfreq(n).astype("f4"),
        np.fft.fftshift(x),
        np.fft.ifftshift(x, (0, 2)),
    ]
    FOUR.check(tensors, expected)


def test_empty_tensors_give_numpys_results():
    x = np.empty((0, 4))
    assert_same(dm.fft.rfft(x).compute(), np.fft.rfft(x))
    assert_same(dm.fft.fft(x, n=3, axis=0).compute(), np.zeros((3, 4), complex))


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda t: dm.fft.fft(t, n=0), ValueError, "at least one point"),
        (lambda t: dm.fft.fft(t, n=-1), ValueError, "at least one point"),
        (lambda t: dm.fft.irfft(t[:, :1]), ValueError, "at least one point"),
        (lambda t: dm.fft.fft(t, axis=2), IndexError, "out of bounds"),
        (lambda t: dm.fft.hfft(t, norm="unitary"), ValueError, "norm must be"),
        (lambda t: dm.fft.fftn(t, s=(2,), axes=(0, 1)), ValueError, "s has 1 entries"),
        (lambda t: dm.fft.rfft(t * 1j), TypeError, "real numbers"),
        (lambda t: dm.fft.fftfreq(4, dtype=int), ValueError, "floating-point"),
    ],
)
def test_bad_arguments_are_refused_at_the_call(call, error, message):
    with pytest.raises(error, match=message):
        call(dm.ones((3, 4)))


@pytest.mark.gpu
@needs_gpu
@pytest.mark.parametrize("dtype", ["complex64", "complex128"])
@pytest.mark.parametrize(
    ("name", "shape"), [("rfftn", (9, 8, 6)), ("irfftn", (9, 8, 6)), ("ifftn", (6007,)), ("irfftn", (301,))]
)
def test_transforms_run_on_a_gpu(name, shape, dtype):
    x = operand_for(name, shape, dtype)
    tensor = getattr(dm.fft, name)(to_device(x, gpu=True))
    assert_same(tensor.compute(machine=dm.Machine(1, 2), spread=True), getattr(np.fft, name)(x))
