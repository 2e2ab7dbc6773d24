"""The GPU path in this process, above all where CuPy's own behaviour is not NumPy's."""

import random
import threading

import ml_dtypes
import numpy as np
import pytest
import scipy.sparse
from arrays import assert_same, sample
from chain_programs import ANY_CHAIN, CASES, build, forced_chains, random_chain
from contraction_cases import contractions
from gpus import IS_STAND_IN, MARKS, batch_of, beside_a_gpu_array, cupy, product_error, program
from hypothesis import given, settings
from hypothesis import strategies as st
from places import Place, tiles_of
from plans import labels_of

import daskmap as dm
from daskmap.io.sources import digest
from daskmap.kernels import transfer
from daskmap.kernels.contraction import Contract, cutensor
from daskmap.prepared import GemmBatch, Ttm

pytestmark = [*MARKS, pytest.mark.filterwarnings("ignore::RuntimeWarning")]

SPREAD = {"machine": dm.Machine(2, 2), "spread": True}


@pytest.fixture(params=["cuBLAS", "cuTENSOR"], scope="class")
def library(request):
    if request.param == "cuTENSOR" and not cutensor.is_installed():
        pytest.skip("cuTENSOR is not installed")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(cutensor, "is_preferred", lambda gemm: request.param == "cuTENSOR")
        yield request.param


@settings(max_examples=200)
@given(contraction=contractions())
def test_the_local_kernel_matches_numpy(library, contraction):
    box, operands, output, arrays, expected = contraction
    # Transposing after the upload keeps the operands' strides.
    orders = [np.argsort(array.strides)[::-1] for array in arrays]
    tiles = [
        cupy.asarray(a.transpose(o).copy()).transpose(np.argsort(o).tolist())
        for a, o in zip(arrays, orders, strict=True)
    ]
    assert_same(Contract(operands, output, expected.dtype)(box, *tiles).get()[()], expected)


@pytest.mark.parametrize("machine", [None, dm.Machine(2, 2)], ids=["alone", "2x2 in-process"])
def test_cupy_inputs_are_computed_on_the_gpu(machine):
    a, b = sample((5, 6, 7)), sample((7, 4))
    tensors = program(dm, dm.asarray(cupy.asarray(a)), b)
    Place(machine=machine).check(tensors, program(np, a, b))
    kept = tensors[0].persist(machine=machine, spread=True)
    assert all(isinstance(tile, cupy.ndarray) for copies in tiles_of(kept) for tile in copies)
    assert isinstance(kept.compute(like=cupy.empty(0)), cupy.ndarray)
    inverse = dm.apply(lambda x: cupy.negative(x), kept, shape=kept.shape, dtype=float)
    assert_same(inverse.compute(), -program(np, a, b)[0])


@pytest.mark.parametrize("function", CASES, ids=lambda function: function.__name__)
def test_chains_run_block_by_block(function):
    tensors, expected, largest_bytes = build(function, cupy.asarray)
    _, run = Place(machine=dm.Machine(1, 2)).run(tensors, memory=largest_bytes // 2)
    for result, wanted in zip(run.results, expected, strict=True):
        np.testing.assert_allclose(result, wanted, rtol=1e-11)


@settings(max_examples=25)
@given(program=ANY_CHAIN, seed=st.integers(0, 1000))
def test_any_chain_gives_numpys_values(program, seed):
    tensors, expected = program
    with forced_chains(lambda traced: random_chain(traced, random.Random(seed))):
        Place().check([*tensors, dm.asarray(cupy.ones(1))], [*expected, np.ones(1)])


def test_a_symmetric_product_is_made_as_a_half():
    x = sample((600, 4))
    tensor = dm.asarray(cupy.asarray(x))
    plan, run = Place(machine=dm.Machine(2, 2, flop_rate=1e6)).run([tensor @ tensor.T], memory="5 MiB")
    assert labels_of(plan) == ["half", "add"]
    assert_same(run.results[0], x @ x.T)


def test_a_batch_of_cupy_matrices_is_computed_on_the_gpu():
    Place(machine=dm.Machine(2, 2)).check(*batch_of(cupy.asarray))


@pytest.mark.parametrize("dtype", ["float32", "complex64"])
def test_float32_drops_to_tf32_only_when_asked(library, dtype):
    assert 1e-5 < product_error(dtype, precision="tf32") < 1e-2
    assert product_error(dtype) < 1e-5
    assert product_error("float64", precision="tf32") < 1e-13


# NumPy's answers


@pytest.mark.parametrize("shape", [(3, 3), (2, 3, 3)])
@pytest.mark.parametrize("function", [np.linalg.inv, np.linalg.cholesky, lambda a: np.linalg.solve(a, a)])
def test_a_singular_or_indefinite_matrix_raises(function, shape):
    with pytest.raises(np.linalg.LinAlgError):
        function(dm.asarray(cupy.asarray(np.zeros(shape)))).compute()


@pytest.mark.parametrize(("left", "right"), [((3, 3), (4, 3, 2)), ((5, 1, 3, 3), (4, 3, 2)), ((4, 3, 3), (3,))])
def test_solve_broadcasts_its_stacks(left, right):
    a, b = sample(left) + 10 * np.eye(3), sample(right)
    assert_same(dm.linalg.solve(cupy.asarray(a), b).compute(), np.linalg.solve(a, b))


@pytest.mark.parametrize(
    ("function", "a", "b"),
    [
        *((each, [1.0, 1e17, 5.0, -5.0], [0.1, 3.0, np.inf, np.inf]) for each in (np.floor_divide, np.remainder)),
        (np.fmod, [2**60 + 1], [2]),
        (np.logical_xor, [1j, 0j], [1j, 1 + 0j]),
        (lambda a, b: np.spacing(a) + b, [1.0], [0.0]),
    ],
)
def test_small_tiles_have_numpys_formulas(function, a, b):
    a, b = np.array(a), np.array(b)
    np.testing.assert_array_equal(function(dm.asarray(cupy.asarray(a)), b).compute(), function(a, b), strict=True)


def test_an_integer_to_a_negative_power_raises():
    with pytest.raises(ValueError, match="negative integer powers"):
        (2 ** dm.asarray(cupy.asarray([1, -1]))).compute()


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x != 0,
        lambda x: x.astype("f8"),
        lambda x: x.sum(0),
        lambda x: x.max(),
        lambda x: np.einsum("ij,k->ik", x, np.ones(2, "f4")),
        lambda x: np.concatenate([x, np.zeros((1, 8))]),
        lambda x: x @ np.ones((8, 2)),
        lambda x: np.full_like(x, 1e-41) + x,
    ],
)
def test_float32_denormals_survive_every_kind_of_step(function):
    x = np.full((8, 8), 2.0**-140, "f4")
    np.testing.assert_array_equal(function(dm.asarray(cupy.asarray(x))).compute(**SPREAD), function(x), strict=True)


def test_extended_precision_is_refused_before_any_work():
    with pytest.raises(TypeError, match="GPUs have no extended precision"):
        (dm.asarray(cupy.asarray([1.0])) + np.ones(1, np.longdouble)).compute()


@pytest.mark.parametrize("dtype", ["i1", "?"])
def test_a_tall_product_of_integers(dtype):
    a, b = np.resize(sample((1001, 2), dtype), (65535 * 128 + 9, 2)), sample((2, 2), dtype, seed=1)
    assert_same(dm.matmul(cupy.asarray(a), b).compute(), a @ b)


def test_products_of_integers_are_summed_across_slabs(monkeypatch):
    monkeypatch.setattr("daskmap.kernels.cublas._SLAB", 40)
    for a, b in [(sample((13, 17), "i4"), sample((17, 9), "i4")), (sample((7, 3, 3), "u1"), sample((3, 4), "u1"))]:
        assert_same(dm.matmul(cupy.asarray(a), b).compute(), a @ b)
    assert_same(dm.gemm_batch([cupy.asarray(a[0])], [cupy.asarray(b)]).compute()[0], a[0] @ b)


def test_a_contraction_that_cutensor_refuses_is_right_each_time():
    a = sample((2, 3, 2, 3, 2))
    for _ in range(2):
        assert_same(
            dm.einsum("aibjc,djeif->abcdef", cupy.asarray(a), a).compute(), np.einsum("aibjc,djeif->abcdef", a, a)
        )


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
@pytest.mark.parametrize("subscripts", ["ik,kj->ij", "ki,jk->ij", "bik,bkj->bij", "ikb,kbj->ij", "ik,k->i"])
def test_products_in_half_precision_add_up_in_float32(subscripts, dtype):
    """In their own dtype, sums of ones would stop at 2048 or at 256."""
    extents = {"i": 24, "j": 9, "k": 4096, "b": 2}
    a, b = (np.ones([extents[x] for x in term], dtype) for term in subscripts.partition("->")[0].split(","))
    a[0] = 2
    expected = np.einsum(subscripts, a.astype("f4"), b.astype("f4")).astype(dtype)
    np.testing.assert_array_equal(dm.einsum(subscripts, cupy.asarray(a), b).compute(), expected, strict=True)
    if IS_STAND_IN:
        assert cupy.cuda._calls[-1] == f"cuBLAS {np.dtype(dtype)}"


def test_one_very_long_fibre_is_summed_in_levels():
    matrix = scipy.sparse.csr_array(np.vstack([sample((3, 40_000)), np.ones((1, 40_000)), np.zeros((1, 40_000))]))
    u = sample((40_000, 3))
    assert_same(Ttm(matrix, 1, method="coordinate")(cupy.asarray(u)).todense().get(), matrix @ u)


# Tiles that are made, moved and checked on the GPU


@settings(max_examples=25)
@given(st.lists(st.integers(1, 40), max_size=3), st.sampled_from(["f4", "f8"]), st.data())
def test_random_has_numpys_numbers_in_any_box(shape, dtype, data):
    key = tuple(slice(data.draw(st.integers(0, n - 1)), None, data.draw(st.integers(1, 3))) for n in shape)
    expected = np.random.default_rng(7).random(shape, dtype)[key]
    made = beside_a_gpu_array(dm.random(shape, dtype, seed=7)[key]).compute(**SPREAD)
    np.testing.assert_array_equal(made, expected, strict=True)


def test_random_reaches_far_into_its_stream():
    corner = dm.random((2**30, 2**31), seed=3)[-2:, -20_000:]
    np.testing.assert_array_equal(beside_a_gpu_array(corner).compute(), corner.compute())


@pytest.mark.parametrize("dtype", ["?", "i2", "f8", "c16", ml_dtypes.bfloat16])
@pytest.mark.parametrize("view", [np.asarray, np.transpose, lambda x: x[::-2, 1:].swapaxes(1, 2), lambda x: x[1, 1, 1]])
def test_arrays_cross_the_bus_in_slabs(view, dtype, monkeypatch):
    transfer._pinned_buffer()  # At its real size, for the tests after this one.
    monkeypatch.setattr(transfer, "SLAB_BYTES", 100)
    x = sample((9, 7, 11), dtype)
    np.testing.assert_array_equal(transfer.to_device(view(x), gpu=True).get(), view(x), strict=True)
    on_gpu = cupy.asarray(x)
    np.testing.assert_array_equal(transfer.to_device(on_gpu if view is np.asarray else view(on_gpu), False), view(x))


def test_files_and_functions_are_loaded_block_by_block(tmp_path, monkeypatch):
    monkeypatch.setattr("daskmap.io.functions.HOST_SLAB_BYTES", 8000)
    x, sizes = sample((300, 200)), []
    np.save(tmp_path / "x.npy", np.asfortranarray(x))
    dm.asarray(x).to_zarr(tmp_path / "x.zarr")
    made = dm.from_function(lambda box: sizes.append(x[box].nbytes) or x[box], x.shape, float)
    for source in (dm.load(tmp_path / "x.npy"), dm.load(tmp_path / "x.zarr"), made):
        assert_same(beside_a_gpu_array(source).compute(), x)
    assert max(sizes) <= 8000


def test_strided_crops_of_files_and_functions_are_loaded_onto_the_gpu(tmp_path):
    x = sample((30, 20))
    dm.asarray(x).to_zarr(tmp_path / "x.zarr")
    made = dm.from_function(x.__getitem__, x.shape, float)
    for source in (dm.load(tmp_path / "x.zarr"), made, dm.random(x.shape), dm.asarray(cupy.asarray(x))):
        expected = source.compute()[25:2:-3, 5:]
        assert_same(beside_a_gpu_array(source)[25:2:-3, 5:].compute(), expected)


def test_a_stamp_notices_any_change_to_an_array_on_the_gpu():
    x = sample((50, 40), "c8")
    changed, swapped = x.copy(), x[[1, 0, *range(2, 50)]]
    changed[-1, -1] += 1e-3j
    stamps = [digest(dm.asarray(cupy.asarray(each)[:, ::-1])._view.value) for each in (x, x.copy(), changed, swapped)]
    assert stamps[0] == stamps[1] and len(set(stamps)) == 3


def test_a_batch_that_is_called_again_reads_its_operands_again():
    a, b = (dm.Ragged.pack([cupy.asarray(sample((n, n), seed=seed)) for n in (3, 20)]) for seed in range(2))
    batch, out = GemmBatch(a, b), dm.Ragged(cupy.empty(409), [(3, 3), (20, 20)])
    for left, alpha in [(a, 1), (a, 1), (b, 1), (b, 2), (a, 1)]:
        left.data[...] = left.data + 1
        assert batch(left, b, alpha=alpha, out=out) is out
        assert_same(out[1].get(), alpha * left[1].get() @ b[1].get())


def test_tables_that_one_stream_uploaded_are_there_for_another():
    a = dm.Ragged.pack([cupy.asarray(sample((n, n))) for n in (5, 7)])
    cupy.cuda.Device().synchronize()
    results = []

    def call():
        with cupy.cuda.Stream(non_blocking=True):
            results.append(batch(a, a)[1].get())

    with cupy.cuda.Stream(non_blocking=True) as first:
        batch = GemmBatch(a, a)
        batch(a, a)
        (thread := threading.Thread(target=call)).start()
        thread.join()
    first.synchronize()
    assert_same(results[0], sample((7, 7)) @ sample((7, 7)))


if IS_STAND_IN:
    from cupy._arrays import usage

    @pytest.mark.parametrize(("subscripts", "expected"), [("ijk,jkl->il", "cuBLAS"), ("ikj,jlk->il", "cuTENSOR")])
    def test_cutensor_takes_the_contractions_that_cublas_needs_a_copy_for(subscripts, expected):
        a = sample((6, 6, 6))
        cupy.cuda._calls.clear()
        assert_same(dm.einsum(subscripts, cupy.asarray(a), a).compute(), np.einsum(subscripts, a, a))
        assert cupy.cuda._calls == [f"{expected} float64"]

    def test_a_large_array_pins_no_more_than_the_fixed_buffer():
        before = usage["pinned"]
        assert beside_a_gpu_array(np.ones(9 << 20))[-1].compute() == 1
        assert usage["pinned"] - before < 34 << 20

    def test_generated_tensors_are_not_uploaded():
        before = usage["uploaded"]
        beside_a_gpu_array(dm.random(10_000) + dm.zeros(10_000) + dm.ones(10_000)).sum().compute()
        assert usage["uploaded"] - before < 10_000

    def test_inputs_are_not_downloaded_to_be_hashed():
        from cupyx.scipy.sparse import csr_matrix

        host = scipy.sparse.random(300, 300, 0.2, "csr", rng=0)
        sparse = dm.asarray(csr_matrix(tuple(map(cupy.asarray, (host.data, host.indices, host.indptr))), host.shape))
        dense, before = dm.asarray(cupy.asarray(sample((300, 300)))), usage["downloaded"]
        dense._view.value.stamp()
        assert np.isclose(sparse.sum().compute(), host.sum())
        assert usage["downloaded"] - before < 1000

    def test_in_this_process_a_plan_leaves_room_for_what_others_hold_on_the_gpu(monkeypatch):
        total = beside_a_gpu_array(dm.zeros((8192, 8192))).sum()
        monkeypatch.setenv("STAND_IN_TAKEN", "1800")
        assert dm.plan(total).peak_bytes < 248 << 20
