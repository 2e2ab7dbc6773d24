"""The eager stencil kernel, on each kind of device."""

import dataclasses
import pickle

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from stencil_answers import assert_close, by_gcc, by_numpy
from stencil_cases import BOUNDARIES, cases, grid, neighbours
from targets import GPUS, Device, needs_gpu

import daskmap as dm
from benchmarks.stencils_in_c import BENCHMARKS
from daskmap.kernels.stencil import cpu, cuda, sizing
from daskmap.kernels.threads import blas
from daskmap.prepared import StencilSweep


def upwind(u):
    return 0.5 * u[0, 0] + 0.375 * u[-1, 0] + 0.125 * u[1, -2]


def swept(device, update, x, *arguments, coefficients=(), **keywords):
    x, fields = device.put(x, slack=3), tuple(map(device.put, coefficients))
    return device.get(StencilSweep(update, x, *arguments, coefficients=fields, **keywords)(x))


@pytest.mark.parametrize(
    "name", [pytest.param(n, marks=[pytest.mark.slow] * (len(b.offsets) > 100)) for n, b in BENCHMARKS.items()]
)
def test_the_papers_benchmarks_match_gcc_on_the_cpu(name):
    benchmark = BENCHMARKS[name]
    x = 10 * grid((45, 139) if benchmark.rank == 2 else (15, 19, 41), "float32")
    stencil = dm.Stencil.from_c(benchmark.source)
    assert (stencil.radius, stencil.dtype) == ((benchmark.radius,) * benchmark.rank, np.float32)
    for degree in (None, 1, 3):
        assert_close(swept(Device("host"), stencil, x, 7, degree=degree), by_gcc(benchmark.source, x, 7))


@pytest.mark.gpu
@needs_gpu
@pytest.mark.parametrize("name", BENCHMARKS)
def test_the_papers_benchmarks_match_gcc_in_cuda_at_several_degrees(name, monkeypatch):
    benchmark = BENCHMARKS[name]
    x = 10 * grid((19, 131) if benchmark.rank == 2 else (11, 13, 15), "float32")
    stencil = dm.Stencil.from_c(benchmark.source)
    # Deeper ones would spill registers, so that the model drops them.
    degrees = {(2, 1): (1, 3, 10), (3, 1): (1, 3, 4), (2, 2): (1, 3)}.get((benchmark.rank, benchmark.radius), (1, 2))
    for number, degree in enumerate(degrees):
        if len(GPUS) > 1:
            monkeypatch.setattr("host_cuda.backwards", number % 2)
        steps = degree + 1 + (degree == 1)
        assert_close(swept(Device("CUDA"), stencil, x, steps, degree=degree), by_gcc(benchmark.source, x, steps))


def test_random_stencils_and_boundaries_match_numpy(device):
    @settings(max_examples=12 if device.gpu else 40)
    @given(cases(), st.sampled_from([None, 1, 2, 3]))
    def check(case, degree):
        assert_close(swept(device, *case.arguments, **case.keywords, degree=degree), case.expected)

    check()


@pytest.mark.slow
@settings(max_examples=60)
@given(cases(most_steps=20), st.integers(1, 6), st.integers(1, 3), st.integers(1, 9), st.integers(1, 3))
def test_any_blocks_bands_and_tiles_give_the_same_bits(case, degree, blocks, tile, tiles):
    whole = swept(Device("host"), *case.arguments, **case.keywords, degree=1)
    rank = max(case.x.ndim, 2)
    sizes = sizing.Sizes(degree, (blocks,) * rank, tile * tiles, (tile,) * (rank - 1))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(cpu, "threads_for", lambda elements: blocks)
        patch.setattr(cpu, "sizes_for", lambda *_: sizes)
        np.testing.assert_array_equal(swept(Device("host"), *case.arguments, **case.keywords), whole)
    assert_close(whole, case.expected)


@pytest.mark.parametrize("shape", [(300_000,), (700, 1300), (70, 90, 110), (40_000, 3)])
def test_grids_larger_than_the_caches_are_blocked_and_threaded(shape, monkeypatch):
    def update(u):
        return neighbours(u, len(shape)) / 7

    monkeypatch.setattr(cpu, "caches", lambda: sizing.Caches(1 << 16, 1 << 20))
    x = grid(shape, "float32")
    with blas().limit(limits=2):
        sweep = StencilSweep(update, x, 17, "periodic")
    assert sweep.degree > 1 and np.prod(sweep._sweep.kernel.sizes.blocks) > 1
    assert_close(sweep(x), by_numpy(update, x, 17, "periodic"))


@pytest.mark.parametrize("steps", [0, 1, 4, 5])
def test_out_may_be_the_grid_or_a_coefficient_or_any_view(device, steps):
    def update(u, k):
        return k[0, 1] * upwind(u)

    x, k = grid((23, 37)), grid((23, 37), seed=1)
    expected = by_numpy(update, x, steps, "periodic", coefficients=(k,))
    for pick in range(3):
        arrays = [device.put(x), device.put(k), device.put(x.T, slack=2).T]
        sweep = StencilSweep(update, arrays[0], steps, "periodic", coefficients=(arrays[1],), degree=2)
        assert sweep(arrays[0], out=arrays[pick]) is arrays[pick]
        assert_close(device.get(arrays[pick]), expected)
        np.testing.assert_array_equal(device.get(arrays[not pick]), (x, k)[not pick])
    assert device.margins_are_intact(arrays[2].T)


@pytest.mark.parametrize("boundary", BOUNDARIES)
def test_nan_and_infinity_spread_no_further_than_they_should(device, boundary):
    x = grid((40, 50))
    x[3, 48], x[30, 1] = np.nan, np.inf
    expected = by_numpy(upwind, x, 5, boundary)
    assert 2 < np.count_nonzero(~np.isfinite(expected)) < 100
    assert_close(swept(device, upwind, x, 5, boundary, degree=3), expected)


@pytest.mark.gpu
@needs_gpu
@pytest.mark.parametrize("degree", [16, 24])
def test_high_degrees_across_several_blocks_and_spans(degree):
    def update(u):
        return (u[-1, 0] + u[1, 0]) * 0.25 + 0.375 * u[0, 1] + 0.125 * u[0, -1]

    device, x = Device("CUDA"), grid((45, 110), "float32")
    sweep = StencilSweep(update, device.put(x), degree + 3, "reflect", degree=degree)
    kernel = sweep._sweep.kernel
    kernel.configuration = kernel.configuration._replace(block=(128,), span=32)
    assert sweep.degree == degree
    assert_close(device.get(sweep(device.put(x))), by_numpy(update, x, degree + 3, "reflect"))


@pytest.mark.gpu
@needs_gpu
def test_tuning_times_the_best_five_and_later_sweeps_take_the_winner(monkeypatch):
    device, x, timed = Device("CUDA"), grid((20, 33), "float32"), []
    launch = cuda.CudaStencilKernel.__call__

    def seconds(work):
        work()
        return 1e-3 if len(dict.fromkeys(timed)) == 3 else 1.0

    monkeypatch.setattr(
        cuda.CudaStencilKernel, "__call__", lambda self, *a: (timed.append(self.configuration), launch(self, *a))
    )
    monkeypatch.setattr(cuda, "_time_launch", seconds)
    sweeps = [StencilSweep(upwind, device.put(x), 3, tune=tune) for tune in (False, True, True, False)]
    first, *later = (sweep._sweep.kernel.configuration for sweep in sweeps)
    finalists = list(dict.fromkeys(timed))
    assert (len(finalists), len(timed), first, later) == (5, 15, finalists[0], [finalists[2]] * 3)
    assert_close(device.get(sweeps[-1](device.put(x))), by_numpy(upwind, x, 3))


def test_a_formula_of_a_thousand_terms_can_be_pickled():
    form = dm.Stencil.from_c(BENCHMARKS["box3d4r"].source)._form
    assert pickle.loads(pickle.dumps(form)) == dataclasses.replace(form)


def test_a_call_with_the_wrong_array_raises_before_it_writes():
    x = grid((9, 9))
    sweep, frozen = StencilSweep(upwind, x, 2), x.copy()
    frozen.flags.writeable = False
    for error, words, call in [
        (ValueError, r"x has shape \(8, 9\)", lambda: sweep(x[1:])),
        (TypeError, "out must be float64", lambda: sweep(x, out=x.astype("f"))),
        (ValueError, "read-only", lambda: sweep(x, out=frozen)),
        (TypeError, "NumPy or CuPy", lambda: sweep(dm.asarray(x))),
        (ValueError, "degree must be at least 1", lambda: StencilSweep(upwind, x, 2, degree=0)),
    ]:
        with pytest.raises(error, match=words):
            call()
    np.testing.assert_array_equal(x, frozen)


def test_a_sweep_can_be_pickled():
    (sweep := StencilSweep(upwind, x := grid((9, 40)), 5, degree=2))(x)
    assert_close(pickle.loads(pickle.dumps(sweep))(x), by_numpy(upwind, x, 5))
