"""The GPU path. Without a GPU, `test_gpu_standin.py` runs this file against a stand-in for CuPy."""

import sys

import numpy as np
import pytest
from arrays import assert_same, sample, seq
from clusters import extra_worker, own_cluster
from contraction_cases import contractions
from hypothesis import given, settings
from places import Place, tiles_of

import daskmap as dm
from daskmap import cli
from daskmap.kernels.arrays import gpu_count
from daskmap.kernels.contraction import Contract, cutensor
from daskmap.runtime import hardware

cupy = pytest.importorskip("cupy")
pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not cupy.cuda.is_available(), reason="no CUDA device")]

IS_STAND_IN = "standins" in cupy.__file__
PROTOCOLS = ["tcp"] + ["ucx"] * (hardware.is_installed("distributed_ucxx") and not IS_STAND_IN)


@pytest.fixture(params=["cuBLAS", "cuTENSOR"], scope="class")
def library(request):
    if request.param == "cuTENSOR" and not cutensor.is_installed():
        pytest.skip("cuTENSOR is not installed")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(cutensor, "pays", lambda gemm: request.param == "cuTENSOR")
        yield request.param


@pytest.fixture(params=PROTOCOLS, scope="module")
def gpus(request):
    """Four workers, on however many GPUs there are."""
    pytest.importorskip("dask_cuda")
    with own_cluster(2, 2, protocol=request.param) as client:
        yield Place(client=client)


def program(xp, a, b):
    product = xp.einsum("ijk,kl->lji", a, b)
    return [
        product,
        xp.roll(product * 2, 1, 0).reshape(-1)[::-3],
        xp.where(product > 0, product, 1.5).max(axis=1),
        a.sum(),
        xp.where(True, product, 0.0),
    ]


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


def batch_of(to_device):
    a, b = [sample((n, 9 - n)) for n in range(9)], [sample((9 - n, 5)) for n in range(9)]
    first = dm.gemm_batch([*map(to_device, a)], b)
    expected = np.ravel([(x @ y).T @ x @ y for x, y in zip(a, b, strict=True)])
    return dm.gemm_batch(first, first, transpose_a=True).data, expected


def test_a_batch_of_cupy_matrices_is_computed_on_the_gpu():
    Place(machine=dm.Machine(2, 2)).check(*batch_of(cupy.asarray))


def product_error(dtype, **options):
    a, b = np.random.default_rng(0).standard_normal((2, 512, 512)).astype(dtype)
    exact = a.astype(np.complex128) @ b
    return np.linalg.norm(dm.matmul(cupy.asarray(a), b).compute(**options) - exact) / np.linalg.norm(exact)


@pytest.mark.parametrize("dtype", ["float32", "complex64"])
def test_float32_drops_to_tf32_only_when_asked(library, dtype):
    assert 1e-5 < product_error(dtype, precision="tf32") < 1e-2
    assert product_error(dtype) < 1e-5
    assert product_error("float64", precision="tf32") < 1e-13


if IS_STAND_IN:

    @pytest.mark.parametrize(("subscripts", "expected"), [("ijk,jkl->il", "cuBLAS"), ("ikj,jlk->il", "cuTENSOR")])
    def test_cutensor_takes_the_contractions_that_cublas_needs_a_copy_for(subscripts, expected):
        a = sample((6, 6, 6))
        cupy.calls.clear()
        assert_same(dm.einsum(subscripts, cupy.asarray(a), a).compute(), np.einsum(subscripts, a, a))
        assert cupy.calls == [expected]


@pytest.mark.slow
class TestOnWorkers:
    def test_tiles_are_cupy_arrays(self, gpus):
        a, b = sample((50, 60, 70)), sample((70, 4))
        assert gpus.check(program(dm, dm.asarray(a), cupy.asarray(b)), program(np, a, b)).inter_node_bytes
        kept = dm.persist(seq(8, 8), dm.from_function(seq(8, 8).__getitem__, (8, 8), float), **gpus.options)
        product = (kept[0] @ kept[1]).persist(spread=True)
        tiles = [future for each in (*kept, product) for copies in tiles_of(each) for future in copies]
        assert all(gpus.client.gather(gpus.client.map(lambda tile: hasattr(tile, "get"), tiles)))
        assert_same(product.compute(like=cupy.empty(0), spread=True).get(), seq(8, 8) @ seq(8, 8))

    def test_they_run_a_batch(self, gpus):
        gpus.check(*batch_of(np.asarray))

    @pytest.mark.skipif(not hardware.is_installed("rmm"), reason="RMM is not installed")
    def test_cupy_draws_from_rmms_pool(self, gpus):
        dm.Machine.from_client(gpus.client)
        allocators = gpus.client.run(lambda: sys.modules["cupy"].cuda.get_allocator().__name__)
        assert set(allocators.values()) == {"rmm_cupy_allocator"}

    def test_a_client_without_a_gpu_gets_numpy_chunks(self, gpus, monkeypatch):
        monkeypatch.setattr("daskmap.io.tiles.gpu_count", lambda: 0)
        array = dm.matmul(seq(8, 8), seq(8, 8)).to_dask(**gpus.options)
        assert_same(array.compute(scheduler=gpus.client), seq(8, 8) @ seq(8, 8))

    def test_precision_reaches_them(self, gpus):
        assert product_error("float32", **gpus.options) < 1e-5
        assert product_error("float32", precision="tf32", **gpus.options) > 1e-5

    def test_a_product_streams_from_and_to_storage(self, gpus, tmp_path):
        np.save(tmp_path / "a.npy", a := sample((256, 256)))
        (dm.load(tmp_path / "a.npy") @ a).to_zarr(tmp_path / "c.zarr", memory="1 MiB", **gpus.options)
        assert_same(dm.load(tmp_path / "c.zarr").compute(), a @ a)

    def test_workers_that_share_a_gpu_share_its_memory_and_the_doctor_says_so(self, gpus, capsys):
        sharers = -(-4 // gpu_count())
        assert dm.Machine.from_client(gpus.client).device_memory <= 0.8 * hardware.own_gpu().memory / sharers
        cli.main(["doctor", gpus.client.scheduler.address])
        printed = capsys.readouterr().out
        assert hardware.own_gpu().uuid in printed
        assert (f"{sharers} workers share GPU" in printed) == (sharers > 1)

    def test_they_can_be_calibrated(self, gpus, tmp_path):
        assert cli.main(["calibrate", gpus.client.scheduler.address, "-o", str(tmp_path / "machine.json")]) == 0
        measured = Place(gpus.client, dm.Machine.load(tmp_path / "machine.json"))
        measured.check(dm.matmul(seq(9, 9), seq(9)), seq(9, 9) @ seq(9))

    def test_a_cpu_worker_among_them_is_left_out_with_a_message(self, gpus, caplog):
        caplog.set_level("WARNING")
        with extra_worker(gpus.client):
            assert gpus.check(dm.matmul(seq(9, 9), seq(9, 9)), seq(9, 9) @ seq(9, 9)).devices_used == 4
        assert "using the GPU workers alone: 4 of 5" in caplog.text
