"""Runs that go wrong: workers die, retire and arrive late, kernels raise, and users interrupt."""

import asyncio
import contextlib
import gc
import logging
import os
import signal
import subprocess
import sys
import threading
from concurrent.futures import CancelledError, ThreadPoolExecutor
from functools import partial

import dask
import dask.array as da
import numpy as np
import pytest
import xarray
import zarr
from arrays import assert_same, sample
from boxes import count, logged, ones
from clusters import held, own_cluster
from distributed import Client, LocalCluster, WorkerPlugin, worker_client
from places import tiles_of
from plans import tasks_of
from sparse_cases import scattered
from stencil_answers import by_numpy
from waiting import eventually

import daskmap as dm
from benchmarks.faults import FAULTS, FROZEN_EVERY, PATIENT, WATCHFUL, WORKERS, Assassin, trial
from benchmarks.regimes import FREE
from daskmap.lowering.instructions import Start
from daskmap.runtime.cluster.lineage import MAX_DEPTH

A, B = sample((301, 211)), sample((211, 257))


@pytest.fixture(scope="module")
def mortals():
    with dask.config.set(PATIENT), own_cluster(2, 2, silence_logs=logging.CRITICAL) as client:
        yield client


@pytest.fixture
def options(mortals):
    """For a cluster whose nannies restart dead workers."""
    mortals.wait_for_workers(WORKERS, timeout=60)
    return {"client": mortals, "spread": True}


def kill_one(client):
    address, process = min(client.run(os.getpid).items())
    os.kill(process, signal.SIGKILL)
    eventually(lambda: address not in client.nthreads())


def once(condition, action, *arguments):
    threading.Thread(target=lambda: [eventually(condition), action(*arguments)]).start()


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(len(FAULTS)), ids=FAULTS)
def test_a_killed_worker_costs_a_warning_and_nothing_else(options, seed, tmp_path):
    with options["client"].as_current():
        outcome = trial(options["client"], seed, tmp_path)
    assert outcome.is_right, outcome.description
    assert 1 <= outcome.warnings <= outcome.victims, outcome.description


@pytest.mark.slow
def test_a_frozen_worker_leaves_no_peer_waiting(tmp_path):
    with dask.config.set(PATIENT | WATCHFUL), own_cluster(2, 2, silence_logs=logging.CRITICAL) as client:
        with client.as_current():
            outcome = trial(client, FROZEN_EVERY - 1, tmp_path)
        eventually(lambda: not any(client.run(lambda dask_worker: len(dask_worker.active_keys)).values()))
    assert (outcome.fault, outcome.victims, outcome.is_right) == ("frozen", 1, True)


@pytest.mark.slow
def test_a_broken_connection_between_living_workers_costs_another_attempt(cluster, tmp_path):
    def cut_connections(dask_worker):
        for comm, op in list(dask_worker._comms.items()):
            if op == "daskmap_serve_peer":
                comm.abort()

    cluster.check(dm.matmul(A, B).T @ A, (A @ B).T @ A)
    slow = dm.from_function(logged(tmp_path, seconds=1.5), (301, 211), float)
    with ThreadPoolExecutor(1) as pool:
        result = pool.submit(((slow @ B).T @ A).compute, **cluster.options)
        eventually(lambda: count(tmp_path))
        cluster.client.run(cut_connections)
        assert_same(result.result(), (np.ones(A.shape) @ B).T @ A)


@pytest.mark.slow
def test_a_stencil_outlives_a_death_between_its_rounds(options, tmp_path):
    def update(u):
        return (u[-1, 0] + u[0, 1]) / 2

    client, x = options["client"], sample((90, 70))
    machine = dm.Machine.from_client(client, flop_rate=1e6, **FREE)
    plan = dm.plan(dm.stencil(update, x, 40, "periodic"), into="client", machine=machine, **options)
    kernels = [number for number, task in enumerate(tasks_of(plan)) if task.name == "compute"]
    assert len(kernels) >= 3 * WORKERS
    client.register_plugin(Assassin({kernels[len(kernels) // 2]}, tmp_path))
    with pytest.warns(RuntimeWarning, match="left the cluster"):
        assert_same(plan.run().results[0], by_numpy(update, x, 40, "periodic"))
    client.unregister_worker_plugin(Assassin.name)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*left the cluster")
def test_persisted_slices_of_expressions_are_made_again_from_their_crops(options, tmp_path):
    np.save(tmp_path / "a.npy", A)
    inputs = [dm.asarray(A), dm.load(tmp_path / "a.npy"), dm.asarray(A).persist(**options)]
    kept = [(each @ B)[5:60:2].persist(**options) for each in inputs]
    dm.wait(*kept)
    kill_one(options["client"])
    for each in kept:
        assert_same(each.compute(), (A @ B)[5:60:2])


@pytest.mark.slow
def test_a_persisted_sparse_tensor_and_its_product_are_made_again(options):
    (tensor, dense), u, v = scattered((20, 9, 8), 600), sample((8, 3)), sample((9, 2))
    kept = dm.asarray(tensor).persist(**options)
    half = dm.ttm(kept, u, 2).persist(**options)
    dm.wait(half)
    tensor.data[:] = 0
    kill_one(options["client"])
    with pytest.warns(RuntimeWarning, match="left the cluster"):
        made = dm.compute(dm.ttm(half, v, 1).todense(), dm.einsum("ijk,kr,js->isr", kept, u, v), **options)
    for each in made:
        assert_same(each, np.einsum("ijk,kr,js->isr", dense, u, v))


@pytest.mark.slow
def test_after_persist_only_the_lost_tiles_are_made_again(options, tmp_path):
    kept = (dm.from_function(logged(tmp_path), 4000, float) * 2).persist(**options)
    dm.wait(kept)
    assert count(tmp_path) == 4
    kill_one(options["client"])
    with pytest.warns(RuntimeWarning, match="left the cluster") as caught:
        assert kept.sum().compute(**options) == 8000
        assert kept.max().compute(**options) == 2
    assert (count(tmp_path), len(caught)) == (5, 1)


class SlowStart(WorkerPlugin):
    """Keeps a restarted worker known to the scheduler, but not yet running."""

    name = "slow start"

    async def setup(self, worker):
        await asyncio.sleep(1)


@pytest.mark.slow
def test_recovery_waits_until_a_restarted_worker_takes_work(options):
    kept = dm.asarray(A).persist(**options)
    dm.wait(kept)
    options["client"].register_plugin(SlowStart())
    kill_one(options["client"])
    with pytest.warns(RuntimeWarning, match="left the cluster"):
        assert_same((kept + 1).compute(**options), A + 1)
    options["client"].unregister_worker_plugin(SlowStart.name)
    holders = options["client"].who_has([future for copies in tiles_of(kept) for future in copies])
    assert len({address for addresses in holders.values() for address in addresses}) == WORKERS


@pytest.mark.slow
def test_dropped_ancestors_are_made_again_from_lineage(options):
    x, expected = dm.asarray(A), A
    for step in range(4):
        x, expected = (dm.roll(x, 100, 0) + step).persist(**options), np.roll(expected, 100, 0) + step
    dm.wait(x)
    kill_one(options["client"])
    with pytest.warns(RuntimeWarning, match="left the cluster"):
        assert_same(x.compute(), expected)


@pytest.mark.slow
def test_past_the_depth_lineage_is_cut_and_a_checkpoint_recovers(options, tmp_path):
    x = dm.asarray(A, name="start")
    for _ in range(MAX_DEPTH + 2):
        x = (x + 1).persist(**options)
    saved = (x + 1).persist(checkpoint=tmp_path / "state", **options)
    later = (saved * 2).persist(**options)
    del saved
    dm.wait(later)
    kill_one(options["client"])
    with pytest.warns(RuntimeWarning, match="left the cluster"):
        assert_same(later.compute(), 2 * (A + MAX_DEPTH + 3))
    with pytest.raises(dm.WorkerLost, match=rf"{MAX_DEPTH} runs.*checkpoint=path"):
        x.compute()


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*left the cluster")
def test_recovery_never_reads_data_that_has_changed_and_names_it(options, tmp_path):
    small, large, factor = A.copy(), sample((600, 600)), [2]
    for name in ("changed.npy", "deleted.npy"):
        np.save(tmp_path / name, A)
    inputs = {
        "small": small,
        "function": dm.from_function(lambda slices: factor[0] * A[slices], A.shape, float),
        "large": dm.asarray(large, name="large"),
        **{name: dm.load(tmp_path / name) for name in ("changed.npy", "deleted.npy")},
    }
    kept = {name: dm.abs(each).persist(**options) for name, each in inputs.items()}
    dm.wait(*kept.values())
    small[:], large[0, 0], factor[0] = 0, 99, 7
    np.save(tmp_path / "changed.npy", A + 1)
    (tmp_path / "deleted.npy").unlink()
    kill_one(options["client"])
    assert_same(kept.pop("small").compute(), abs(A))
    assert_same(kept.pop("function").compute(), abs(2 * A))
    for name, tensor in kept.items():
        with pytest.raises(dm.WorkerLost, match=f"its input .*{name}.* (has changed|can no longer be read)"):
            tensor.compute()


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*left the cluster")
def test_a_task_that_keeps_killing_workers_stops_the_run(options, tmp_path):
    def deadly(slices):
        if slices[0].start == 0:
            (tmp_path / str(os.getpid())).touch()
            os.kill(os.getpid(), signal.SIGKILL)
        return ones(slices)

    with pytest.raises(dm.WorkerLost, match="3 workers died in turn during the same load task of step 1"):
        dm.from_function(deadly, 4000, float).sum().compute(**options)
    assert count(tmp_path) == 3
    assert_same(dm.matmul(A, B).compute(**options), A @ B)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*left the cluster")
def test_a_shared_task_of_a_dask_array_that_keeps_killing_workers_stops_the_run(options):
    deadly = da.from_delayed(dask.delayed(lambda: os.kill(os.getpid(), signal.SIGKILL))(), (40,), float)
    with pytest.raises(dm.WorkerLost, match=r"[34] workers died in turn during the same task of .*theirs"):
        dm.asarray(da.zeros((60, 40), chunks=(20, 40)) + deadly, name="theirs").sum().compute(**options)


@pytest.mark.slow
def test_a_streamed_run_outlives_many_unrelated_deaths(options, tmp_path):
    a = sample((240, 240))
    stored = dm.asarray(zarr.create_array(tmp_path / "a", data=a, chunks=(30, 30)))
    plan = dm.plan(stored @ stored, into=tmp_path / "c", memory="100 kB", **options)
    # Kills at random times would often all strike a new worker's first load, which is slow and so looks deadly.
    kernels = [number for number, task in enumerate(tasks_of(plan)) if task.name == "compute" and task.device == 0]
    assassin = Assassin(set(kernels[1 :: len(kernels) // 4]), tmp_path)
    options["client"].register_plugin(assassin)
    with pytest.warns(RuntimeWarning, match="left the cluster") as warned:
        plan.run()
    options["client"].unregister_worker_plugin(Assassin.name)
    losses = [each for each in warned if "left the cluster" in str(each.message)]
    assert len(losses) == len(assassin.victims()) >= 4
    assert_same(zarr.open(tmp_path / "c")[...], a @ a)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*left the cluster")
def test_a_read_that_has_ended_is_not_blamed_for_later_deaths(options, tmp_path):
    def dies_once(name, vector):
        if not (tmp_path / name).exists():
            (tmp_path / name).touch()
            os.kill(os.getpid(), signal.SIGKILL)
        return vector

    a = sample((512, 512))
    x = (dm.asarray(zarr.create_array(tmp_path / "a", data=a, chunks=(32, 512))) @ a).sum(1)
    for name in ("first", "second", "third"):
        x = dm.apply(partial(dies_once, name), x, shape=x.shape, dtype=float)
    machine = dm.Machine.from_client(options["client"], flop_rate=1e9, storage_bandwidth=1e7, **FREE)
    plan = dm.plan(x, into="client", machine=machine, **options)
    lists = plan._compiled.instruction_lists.values()
    assert all(any(isinstance(each, Start) for each in listed.instructions) for listed in lists)
    assert_same(plan.run().results[0], (a @ a).sum(1))
    assert (tmp_path / "third").exists()


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*left the cluster")
def test_a_result_that_follows_chunks_is_made_again_while_their_tensor_is_kept(options):
    client = options["client"]
    chunks = dm.asarray(client.persist(da.from_array(A, chunks=(7, -1)) + 0))
    doubled = (chunks * 2).persist(client=client)
    dm.wait(doubled)
    kill_one(client)
    assert_same(doubled.compute(client=client), 2 * A)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*left the cluster")
def test_a_dask_array_over_lost_chunks_is_named(options):
    theirs = dm.asarray(dm.matmul(A, B).to_dask(**options) + 1, name="theirs")
    kill_one(options["client"])
    with pytest.raises(dm.WorkerLost, match="theirs"):
        theirs.sum().compute(**options)


@pytest.mark.parametrize("kind", [StopIteration, CancelledError])
def test_exceptions_that_mean_something_to_an_event_loop_reach_the_caller(cluster, kind):
    def fails(slices):
        raise kind

    with pytest.raises(RuntimeError, match=f"{kind.__name__} was raised in step 1"):
        dm.from_function(fails, 8, float).sum().compute(**cluster.options)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*left the cluster")
def test_work_goes_on_with_fewer_workers_when_they_retire(tmp_path):
    with own_cluster(2, 2, silence_logs=logging.CRITICAL) as client, ThreadPoolExecutor(1) as pool:
        options = {"client": client, "spread": True}
        kept = dm.matmul(A, B).persist(**options)
        dm.wait(kept)
        client.retire_workers([min(client.nthreads())])
        run = dm.plan(kept + 1, into="client", **options).run()
        assert_same(run.results[0], A @ B + 1)
        assert run.devices_used == 3

        slow = dm.from_function(logged(tmp_path, seconds=2), (257, 30), float)
        result = pool.submit((kept @ slow).compute, **options)
        eventually(lambda: count(tmp_path))
        client.retire_workers([min(client.nthreads())])
        assert_same(result.result(), A @ B @ np.ones((257, 30)))
        assert len(client.nthreads()) == 2


@pytest.mark.slow
def test_a_dataset_that_is_being_written_outlives_a_death(options, tmp_path):
    log = tmp_path / "log"
    log.mkdir()
    scaled = dm.from_function(logged(log, seconds=0.1), A.shape, float) * np.arange(211)
    dataset = xarray.Dataset({"a": (("y", "x"), scaled), "b": (("y", "x"), -scaled), "c": ("y", scaled.sum(1))})
    dataset.a.encoding = dataset.b.encoding = {"chunks": (16, 53)}
    once(lambda: count(log) > 6, kill_one, options["client"])
    with pytest.warns(RuntimeWarning, match="left the cluster"):
        dataset.to_zarr(tmp_path / "a", consolidated=False, chunkmanager_store_kwargs=options | {"memory": "100 kB"})
    expected = np.ones(A.shape) * np.arange(211)
    for name, values in {"a": expected, "b": -expected, "c": expected.sum(1)}.items():
        assert_same(zarr.open(tmp_path / "a" / name)[...], values)


@pytest.mark.slow
def test_a_worker_that_dies_for_good_leaves_its_work_to_the_rest(tmp_path):
    with own_cluster(1, 3, silence_logs=logging.CRITICAL) as client, ThreadPoolExecutor(1) as pool:
        client.run(lambda dask_worker: setattr(dask_worker, "_on_worker_exit", lambda code: None), nanny=True)
        tensor = dm.from_function(logged(tmp_path, seconds=1), (90, 301), float) @ A
        with pytest.warns(RuntimeWarning, match="left the cluster"):
            result = pool.submit(tensor.compute, client=client, spread=True)
            eventually(lambda: count(tmp_path))
            kill_one(client)
            assert_same(result.result(), np.ones((90, 301)) @ A)
        assert len(client.nthreads()) == 2


def test_a_kernels_exception_reaches_the_caller_with_its_step(place):
    singular = dm.apply(np.linalg.inv, dm.asarray(np.ones((2, 2))) - 1, shape=(2, 2), dtype=float)
    with pytest.raises(np.linalg.LinAlgError, match=r"daskmap: raised in step 2 \(.*inv"):
        (singular @ sample((2, 8))).compute(**place.options)
    with pytest.raises(np.linalg.LinAlgError):
        dm.wait(singular.persist(**place.options))


@pytest.mark.parametrize("run", [dm.compute, lambda tensor, **options: dm.wait(*dm.persist(tensor, **options))])
def test_a_run_that_raises_does_not_keep_its_inputs(cluster, run):
    def fail():
        kept = dm.zeros((8, 8)).persist(**cluster.options)
        keys = {future.key for copies in tiles_of(kept) for future in copies}
        with pytest.raises(np.linalg.LinAlgError):
            run(dm.linalg.inv(kept), **cluster.options)
        return keys

    keys = fail()
    eventually(lambda: gc.collect() >= 0 and not keys & cluster.client.futures.keys())


@pytest.mark.slow
def test_a_run_within_a_run_is_refused():
    def box(slices):
        with worker_client() as client:
            return dm.ones(8)[slices].compute(client=client)

    with own_cluster(1, 1) as client, pytest.raises(dm.DaskmapError, match="cannot start a run on the cluster"):
        dm.from_function(box, 8, float).sum().compute(client=client)


@pytest.mark.slow
@pytest.mark.parametrize("blow", [signal.SIGKILL, signal.SIGSTOP], ids=["killed", "frozen"])
def test_a_lost_scheduler_is_an_error_within_the_time_out(blow, tmp_path):
    file, boxes = tmp_path / "scheduler.json", tmp_path / "boxes"
    boxes.mkdir()
    shared = ["--host", "127.0.0.1", "--scheduler-file", file, "--no-dashboard", "--dashboard-address", "127.0.0.1:0"]
    with contextlib.ExitStack() as stack:
        processes = []
        for role in (["scheduler", "--port", "0"], ["worker", "--no-nanny"]):
            command = [sys.executable, "-m", "dask", *role, *shared]
            processes.append(stack.enter_context(subprocess.Popen(command, stderr=subprocess.DEVNULL)))
            stack.callback(processes[-1].kill)
        client = Client(scheduler_file=str(file), set_as_default=False, timeout=30)
        stack.callback(lambda: [processes[0].kill(), client.close(timeout=1)])
        client.wait_for_workers(1)
        once(lambda: count(boxes), processes[0].send_signal, blow)
        with (
            dask.config.set({"distributed.comm.timeouts.connect": "2 s"}),
            pytest.raises(dm.DaskmapError, match=r"lost its scheduler|scheduler has not answered"),
        ):
            dm.from_function(logged(boxes, seconds=1000), 8, float).compute(client=client)


@pytest.mark.slow
@pytest.mark.parametrize("call", ["compute", "wait", "to_zarr"])
def test_ctrl_c_cancels_the_run_and_frees_its_tiles(options, call, tmp_path):
    (boxes := tmp_path / "boxes").mkdir()
    eventually(lambda: not held(options["client"]))
    tensor, options = dm.from_function(logged(boxes, 0.3), 400_000, float), options | {"memory": 100_000}
    signal.signal(signal.SIGINT, signal.default_int_handler)  # A shell's background job ignores it.
    once(lambda: count(boxes) > 8, signal.pthread_kill, threading.main_thread().ident, signal.SIGINT)
    with pytest.raises(KeyboardInterrupt):
        if call == "to_zarr":
            tensor.to_zarr(tmp_path / "x.zarr", **options)
        elif call == "wait":
            dm.wait(kept := tensor.sum().persist(**options))  # noqa: F841
        else:
            tensor.sum().compute(**options)
    eventually(lambda: not options["client"].run_on_scheduler(lambda dask_scheduler: len(dask_scheduler.tasks)))
    assert count(boxes) < 32
    assert [path.name for path in tmp_path.iterdir()] == ["boxes"]


@pytest.mark.slow
@pytest.mark.filterwarnings("error:.*left the cluster")
def test_a_cluster_with_no_workers_is_waited_for(caplog):
    caplog.set_level(logging.WARNING)
    with (
        LocalCluster(n_workers=0, host="127.0.0.1", dashboard_address="127.0.0.1:0", silence_logs=False) as empty,
        Client(empty, set_as_default=False) as client,
    ):
        with dask.config.set({"daskmap.worker-timeout": "1 s"}), pytest.raises(dm.DaskmapError, match="in 1 s"):
            dm.matmul(A, B).compute(client=client)
        assert "no workers yet; waiting for up to 1 s" in caplog.text
        empty.adapt(minimum=0, maximum=2, interval="100 ms")
        assert_same(dm.matmul(A, B).compute(client=client, spread=True), A @ B)
