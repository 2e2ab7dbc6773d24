"""Programs on Dask-CUDA workers."""

import sys
import time

import ml_dtypes
import numpy as np
import pytest
from arrays import assert_same, sample, seq
from chain_programs import build, fitted_mp2
from clusters import extra_worker, own_cluster
from distributed import futures_of
from gpus import IS_STAND_IN, MARKS, batch_of, cupy, product_error, program
from places import Place, assert_as_planned, tiles_of
from plans import schedule_of

import daskmap as dm
from benchmarks.regimes import FREE
from daskmap import cli
from daskmap.kernels.arrays import gpu_count
from daskmap.runtime.cluster.rpc import get_status
from daskmap.runtime.cluster.workers import hardware

pytestmark = [*MARKS, pytest.mark.slow]

PROTOCOLS = ["tcp"] + ["ucx"] * (hardware.is_installed("distributed_ucxx") and not IS_STAND_IN)


@pytest.fixture(params=PROTOCOLS, scope="module")
def gpus(request):
    """Four workers, on however many GPUs there are."""
    pytest.importorskip("dask_cuda")
    with own_cluster(2, 2, protocol=request.param) as client:
        yield Place(client=client)


def test_tiles_are_cupy_arrays(gpus):
    a, b = sample((50, 60, 70)), sample((70, 4))
    assert gpus.check(program(dm, dm.asarray(a), cupy.asarray(b)), program(np, a, b)).inter_node_bytes
    kept = dm.persist(seq(8, 8), dm.from_function(seq(8, 8).__getitem__, (8, 8), float), **gpus.options)
    product = (kept[0] @ kept[1]).persist(spread=True)
    tiles = [future for each in (*kept, product) for copies in tiles_of(each) for future in copies]
    assert all(gpus.client.gather(gpus.client.map(lambda tile: hasattr(tile, "get"), tiles)))
    assert_same(product.compute(like=cupy.empty(0), spread=True).get(), seq(8, 8) @ seq(8, 8))


def test_the_executor_repeats_a_function_with_a_loop(gpus):
    def power_steps(a, v):
        return dm.while_loop(lambda state: state[0] < 5, lambda state: (state[0] + 1, (a @ state[1]) % 7), (0, v))[1]

    a = seq(40, 40) % 5
    kept = dm.asarray(a).persist(**gpus.options)
    function = dm.jit(power_steps, **gpus.options)
    actual = expected = seq(40, 3)
    for _ in range(4):
        actual = function(kept, actual)
        for _ in range(5):
            expected = (a @ expected) % 7
    assert_same(actual.compute(), expected)


def test_the_executor_moves_pieces_and_reads_files_beside_its_kernels(gpus, tmp_path):
    slow = {"flop_rate": 1e7, "intra_node_bandwidth": 2e6, "inter_node_bandwidth": 1e6, "storage_bandwidth": 1e6}
    machine = dm.Machine.from_client(gpus.client, **slow, **FREE)
    np.save(tmp_path / "a.npy", a := sample((96, 96)))
    (kept,) = dm.persist(a, **gpus.options)
    product = kept @ kept @ dm.load(tmp_path / "a.npy")
    plan = dm.plan(product, into="client", client=gpus.client, machine=machine, spread=True)
    assert schedule_of(plan).overlapped_steps
    run = plan.run()
    assert_as_planned(plan, run)
    assert_same(run.results[0], a @ a @ a)


def test_they_run_a_chain(gpus):
    tensors, expected, largest_bytes = build(fitted_mp2)
    _, run = gpus.run(tensors, memory=largest_bytes // 8)
    np.testing.assert_allclose(run.results, expected, rtol=1e-11)


def test_they_run_a_batch(gpus):
    gpus.check(*batch_of(np.asarray))


@pytest.mark.skipif(not hardware.is_installed("rmm"), reason="RMM is not installed")
def test_cupy_draws_from_rmms_pool(gpus):
    dm.Machine.from_client(gpus.client)
    allocators = gpus.client.run(lambda: sys.modules["cupy"].cuda.get_allocator().__name__)
    assert set(allocators.values()) == {"rmm_cupy_allocator"}
    sizes = gpus.client.run(lambda: sys.modules["rmm"].mr.get_current_device_resource().pool_size())
    assert min(sizes.values()) > dm.Machine.from_client(gpus.client).device_memory


def test_a_client_without_a_gpu_gets_numpy_chunks(gpus, monkeypatch):
    monkeypatch.setattr("daskmap.io.tiles.gpu_count", lambda: 0)
    array = dm.matmul(seq(8, 8), seq(8, 8)).to_dask(**gpus.options)
    assert_same(array.compute(scheduler=gpus.client), seq(8, 8) @ seq(8, 8))


def test_precision_reaches_them(gpus):
    assert product_error("float32", **gpus.options) < 1e-5
    assert product_error("float32", precision="tf32", **gpus.options) > 1e-5


def test_a_product_streams_from_and_to_storage(gpus, tmp_path):
    np.save(tmp_path / "a.npy", a := sample((256, 256)))
    (dm.load(tmp_path / "a.npy") @ a).to_zarr(tmp_path / "c.zarr", memory="1 MiB", **gpus.options)
    assert_same(dm.load(tmp_path / "c.zarr").compute(), a @ a)


def test_workers_that_share_a_gpu_share_its_memory_and_the_doctor_says_so(gpus, capsys):
    sharers = -(-4 // gpu_count())
    assert dm.Machine.from_client(gpus.client).device_memory <= 0.8 * hardware.current_gpu().memory / sharers
    cli.main(["doctor", gpus.client.scheduler.address])
    printed = capsys.readouterr().out
    assert hardware.current_gpu().uuid in printed
    assert (f"{sharers} workers share GPU" in printed) == (sharers > 1)


def test_links_are_planned_at_the_speed_of_the_protocol(gpus):
    topology = dm.Machine.from_client(gpus.client)._topology
    is_tcp = gpus.client.scheduler.address.startswith("tcp")
    assert (topology.rates.intra_node_bandwidth == topology.rates.inter_node_bandwidth == 1e9) == is_tcp
    assert topology.host.relays_pieces == is_tcp


def test_generated_tensors_are_made_on_the_gpus(gpus):
    numbers = dm.random((301, 203), "float32", seed=5)
    expected = np.random.default_rng(5).random((301, 203), "float32")
    run = gpus.check(
        [numbers + dm.full((203,), 2, "float32"), dm.zeros((9, 9), int) - 1], [expected + 2, -np.ones((9, 9), int)]
    )
    assert run.client_bytes == expected.nbytes + 81 * 8


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
def test_half_precision_travels_between_them(gpus, dtype):
    a = sample((40, 24), dtype)
    (kept,) = dm.persist(a, **gpus.options)
    run = gpus.check(kept @ kept.T, (a.astype("f4") @ a.T.astype("f4")).astype(dtype))
    assert run.inter_node_bytes


def test_a_singular_matrix_raises_on_a_worker_too(gpus):
    with pytest.raises(np.linalg.LinAlgError):
        dm.linalg.inv(np.zeros((3, 3))).compute(**gpus.options)


def test_a_client_with_a_gpu_gathers_cupy_chunks(gpus):
    array = dm.matmul(seq(8, 8), seq(8, 8)).to_dask(**gpus.options)
    chunks = gpus.client.gather(futures_of(array))
    assert sum(chunk.get().sum() for chunk in chunks) == (seq(8, 8) @ seq(8, 8)).sum()


def test_data_on_a_workers_host_leaves_its_gpu_free(gpus):
    on_the_host = gpus.client.submit(np.ones, 1 << 22, pure=False)
    on_the_host.exception()
    deadline = time.monotonic() + 20
    while (
        held := max(worker.held for worker in get_status(gpus.client).workers)
    ) >= 1 << 24 and time.monotonic() < deadline:
        time.sleep(0.1)  # Until the next heartbeat.
    assert held < 1 << 24


def test_they_can_be_calibrated(gpus, tmp_path):
    assert cli.main(["calibrate", gpus.client.scheduler.address, "-o", str(tmp_path / "machine.json")]) == 0
    measured = Place(gpus.client, dm.Machine.load(tmp_path / "machine.json"))
    measured.check(dm.matmul(seq(9, 9), seq(9)), seq(9, 9) @ seq(9))


def test_a_cpu_worker_among_them_is_left_out_with_a_message(gpus, caplog):
    caplog.set_level("WARNING")
    with extra_worker(gpus.client):
        assert gpus.check(dm.matmul(seq(9, 9), seq(9, 9)), seq(9, 9) @ seq(9, 9)).devices_used == 4
    assert "using the GPU workers alone: 4 of 5" in caplog.text
