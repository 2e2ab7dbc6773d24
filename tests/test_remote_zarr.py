"""Zarr on a real S3 server on loopback, behind a proxy that counts, holds back and breaks requests."""

import gc
import json
import logging
import os
import re
import signal
import subprocess
import sys
import threading
import traceback
import uuid
from concurrent.futures import ThreadPoolExecutor

import dask
import fsspec
import numpy as np
import pytest
import xarray
import zarr
from arrays import assert_same, sample
from boxes import count, logged, ones
from clusters import own_cluster
from places import assert_as_planned
from plans import schedule_of
from test_memory import MIB, UNPLANNED, on_linux, process_growth
from waiting import eventually

import daskmap as dm
from benchmarks import local_s3
from benchmarks.faults import PATIENT
from benchmarks.local_s3 import KEY, RESET, SECRET, TRUNCATE

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not local_s3.MINIO.exists(), reason="`make s3-server` installs the S3 server"),
]

A, B = sample((61, 47)), sample((47, 53))
WORKERS = 2
ONE_DEVICE = dm.Machine(1, 1)


@pytest.fixture(scope="module")
def running_proxy(tmp_path_factory):
    with (
        local_s3.run_minio(tmp_path_factory.mktemp("minio")) as port,
        local_s3.run_proxy(port) as proxy,
        pytest.MonkeyPatch.context() as patch,
    ):
        for name, value in local_s3.environment(proxy.server_port).items():
            patch.setenv(name, value)
        yield proxy


@pytest.fixture(scope="module")
def client(running_proxy):
    """Its workers' environment has no credentials that the server knows."""
    with dask.config.set(PATIENT), own_cluster(1, WORKERS, silence_logs=logging.CRITICAL) as client:
        yield client


@pytest.fixture(autouse=True)
def proxy(running_proxy, monkeypatch):
    """fsspec's configuration on the client has the credentials."""
    running_proxy.reset()
    monkeypatch.setitem(fsspec.config.conf, "s3", local_s3.storage_options(running_proxy.server_port))
    return running_proxy


class Bucket:
    """A new bucket, which the test itself reaches without the proxy."""

    def __init__(self, port):
        self.name = f"bucket-{uuid.uuid4().hex[:8]}"
        self.options = local_s3.storage_options(port) | {"use_listings_cache": False}
        self.files = fsspec.filesystem("s3", **self.options)
        self.files.mkdir(self.name)

    def __truediv__(self, key):
        return f"s3://{self.name}/{key}"

    def create(self, key, array, length=8, **options):
        chunks = (length,) * array.ndim
        zarr.create_array(self / key, data=array, chunks=chunks, storage_options=self.options, **options)
        return self / key

    def open(self, key):
        return zarr.open(self / key, mode="r", storage_options=self.options)

    def list_keys(self):
        return [path.removeprefix(f"{self.name}/") for path in self.files.find(self.name)]

    def contents(self):
        return {key: self.files.cat_file(self / key) for key in self.list_keys()}

    def let_anyone_read(self):
        resources = [f"arn:aws:s3:::{self.name}", f"arn:aws:s3:::{self.name}/*"]
        rule = {"Effect": "Allow", "Principal": "*", "Action": ["s3:GetObject", "s3:ListBucket"], "Resource": resources}
        policy = json.dumps({"Version": "2012-10-17", "Statement": [rule]})
        self.files.call_s3("put_bucket_policy", Bucket=self.name, Policy=policy)

    def assert_holds_only(self, key, array):
        stored = self.open(key)
        assert_same(np.asarray(stored[...])[()], array)
        assert len(self.list_keys()) == stored.nchunks + 1


@pytest.fixture
def bucket(proxy):
    return Bucket(proxy.upstream_port)


def hold_until_in_flight(proxy, method, wanted):
    """Hold back the requests for chunks until so many are in flight together, or it is clear that they never will."""
    has_given_up = threading.Event()

    def rule(request):
        is_held = request.is_chunk and request.method == method and not has_given_up.is_set()
        if is_held and not proxy.wait_until(lambda: proxy.most_in_flight >= wanted):
            has_given_up.set()

    proxy.reset(rule)


def fail_chunks(proxy, method, fault, key="/c/"):
    proxy.reset(lambda request: fault if request.method == method and key in request.path else None)


def fail_each_once(proxy, fault):
    """The first attempt at each request fails. Return the set of those that have."""
    failed = set()

    def rule(request):
        if request not in failed:
            failed.add(request)
            return fault

    proxy.reset(rule)
    return failed


def fails_late(slices):
    if slices[0].stop == 4000:
        raise ZeroDivisionError("as asked")
    return ones(slices)


# Reading

LAYOUTS = {
    "plain": {},
    "Zarr 2, Fortran": {"zarr_format": 2, "order": "F"},
    "big-endian": {"serializer": zarr.codecs.BytesCodec(endian="big")},
    "sharded": {"shards": (32, 32)},
}


@pytest.mark.parametrize("layout", LAYOUTS.values(), ids=LAYOUTS)
def test_workers_read_their_own_boxes(cluster, bucket, layout):
    a = dm.load(bucket.create("memory_study.zarr", A, **layout))
    b = dm.asarray(zarr.open_array(bucket.create("group/b", B, 16), mode="r"))
    assert cluster.check(a @ b, A @ B).client_bytes == (A @ B).nbytes
    cluster.check([a[3:50:7, ::-2], dm.roll(b, 5, 0)], [A[3:50:7, ::-2], np.roll(B, 5, 0)])


def test_each_worker_has_a_full_window_of_reads_in_flight(cluster, proxy, bucket):
    array = sample((96, 96))
    x = dm.load(bucket.create("x", array))
    hold_until_in_flight(proxy, "GET", 32 * WORKERS)
    cluster.check(-x, -array)
    assert proxy.most_in_flight == 32 * WORKERS


def test_a_thin_slice_is_read_with_many_requests_in_flight(proxy, bucket):
    array = sample((160, 8))
    wide = zarr.create_array(
        bucket / "x", shape=(160, 10**8), chunks=(8, 8), dtype="f8", storage_options=bucket.options
    )
    wide[:, :8] = array
    x = dm.load(bucket / "x")
    hold_until_in_flight(proxy, "GET", 20)
    assert_same(x[:, 3].compute(machine=ONE_DEVICE), array[:, 3])
    assert proxy.most_in_flight == sum(request.is_chunk for request in proxy.started) == 20


def test_a_slow_request_holds_up_no_other(proxy, bucket):
    array = sample((96, 96))
    x = dm.load(bucket.create("x", array))
    overtaken = []

    def rule(request):
        if request.method == "GET" and request.path.endswith("/c/0/0"):
            others = 12 * 12 - 1
            overtaken.append(proxy.wait_until(lambda: sum(each.is_chunk for each in proxy.finished) == others, 12))

    proxy.reset(rule)
    assert_same(x.compute(machine=ONE_DEVICE), array)
    assert overtaken == [True]


def test_a_run_makes_one_request_for_each_chunk_and_none_for_each_box(cluster, proxy, bucket):
    array = sample((128, 128))
    total = dm.load(bucket.create("x", array, 16)).sum()
    proxy.reset()
    plan, run = cluster.run([total], memory=20_000)
    assert_same(run.results[0], array.sum())
    assert schedule_of(plan).kernel_count >= 8
    assert sum(request.is_chunk for request in proxy.started) == 64
    assert sum(request.path.endswith("zarr.json") for request in proxy.started) == 1


def test_the_index_of_a_shard_is_read_once_for_a_box(proxy, bucket):
    array = sample((32, 32))
    x = dm.load(bucket.create("x", array, shards=(32, 32)))
    proxy.reset()
    assert_same(x.compute(machine=ONE_DEVICE), array)
    assert sum(request.is_chunk and request.method == "GET" for request in proxy.started) == 16 + 1


def test_a_store_is_read_afresh_at_each_run(cluster, bucket):
    x = dm.load(bucket.create("x", np.zeros_like(A)))
    cluster.check(x + 1, np.ones_like(A))
    bucket.create("x", A, 20, overwrite=True, compressors=None)
    cluster.check(x + 1, A + 1)
    bucket.create("x", B, overwrite=True)
    with pytest.raises(dm.FormatError, match=r"had shape \(61, 47\)"):
        x.compute(**cluster.options)


def test_what_is_not_an_array_is_refused_with_the_cause(bucket):
    zarr.open_group(bucket / "group", storage_options=bucket.options).create_array("inner", data=A)
    with pytest.raises(dm.FormatError, match="holds inner"):
        dm.load(bucket / "group")
    with pytest.raises(dm.FormatError, match=f"{bucket / 'absent'} is not a finished Zarr array"):
        dm.load(bucket / "absent")


# Memory


def test_no_more_requests_are_in_flight_than_the_plan_has_counted(proxy, bucket):
    array, budget = sample((256, 256)), 200_000
    total = dm.load(bucket.create("x", array, 32)).sum()
    request_bytes = 3 * 32 * 32 * 8
    allowed = 1 + budget // 4 // request_bytes
    plan = dm.plan(total, into="client", machine=ONE_DEVICE, memory=budget)
    hold_until_in_flight(proxy, "GET", allowed)
    run = plan.run()
    assert_same(run.results[0], array.sum())
    assert proxy.most_in_flight == allowed == 3
    assert run.peak_bytes + allowed * request_bytes <= plan.peak_bytes <= budget


@pytest.mark.parametrize("make", [lambda x: x, lambda x: dm.tanh(x + 1).sum(0), lambda x: x @ x], ids=range(3))
def test_a_budget_or_a_stored_plan_that_suits_a_local_store_suits_a_remote_one(bucket, make, tmp_path):
    array = sample((128, 128))
    local = make(dm.asarray(zarr.create_array(tmp_path / "x", data=array, chunks=(32, 32))))
    remote = make(dm.load(bucket.create("x", array, 32)))
    with pytest.raises(dm.DoesNotFit) as refusal:
        dm.plan(local, machine=ONE_DEVICE, memory=1000)
    least = int(re.search(r"memory=(\d+)", str(refusal.value))[1])
    text = dm.plan(local, machine=ONE_DEVICE, memory=least).to_json()
    for plan in (dm.plan(remote, machine=ONE_DEVICE, memory=least), dm.Plan.from_json(text, remote)):
        assert plan.peak_bytes <= least
        assert_same(plan.run().results[0].compute(), local.compute())


@on_linux
def test_workers_that_stream_from_s3_to_s3_grow_by_no_more_than_the_plans_peak(client, bucket):
    array = np.random.default_rng(0).random((3072, 3072))
    tensor = dm.load(bucket.create("x", array, 256)) + 1
    options = {"client": client, "spread": True, "memory": 48 * MIB}
    tensor.to_zarr(bucket / "warm", **options)  # The workers load botocore and LLVM.
    plan = dm.plan(tensor, into=bucket / "y", **options)
    with process_growth(client) as grown:
        plan.run()
    assert max(grown) <= plan.peak_bytes + UNPLANNED
    assert np.array_equal(bucket.open("y")[...], array + 1)


# Failed requests


@pytest.mark.parametrize("fault", [500, 503, RESET, TRUNCATE])
def test_reads_and_writes_outlast_a_transient_failure_of_every_request(cluster, proxy, bucket, fault):
    url = bucket.create("x", A, 32)
    failed = fail_each_once(proxy, fault)
    (dm.load(url)[:8, :4] + 1).to_zarr(url, overwrite=True, **cluster.options)
    assert {request.method for request in failed if request.is_chunk} >= {"GET", "PUT", "COPY", "DELETE"}
    bucket.assert_holds_only("x", A[:8, :4] + 1)


def test_a_burst_of_failures_beyond_botocores_quota_of_retries_is_outlasted(proxy, bucket):
    array = sample((64, 64))
    x = dm.load(bucket.create("x", array))
    proxy.reset(lambda request: 500 if request.is_chunk and proxy.started.count(request) <= 2 else None)
    assert_same(x.compute(machine=ONE_DEVICE), array)


@pytest.mark.parametrize("fault", [503, RESET, TRUNCATE])
def test_reads_over_plain_http_outlast_transient_failures(cluster, proxy, bucket, fault):
    bucket.create("x", A, 32)
    bucket.let_anyone_read()
    failed = fail_each_once(proxy, fault)
    cluster.check(-dm.load(f"http://127.0.0.1:{proxy.server_port}/{bucket.name}/x"), -A)
    assert sum(request.is_chunk for request in failed) == 4


@pytest.mark.parametrize(("fault", "error"), [(403, PermissionError), (500, OSError), (TRUNCATE, OSError)])
def test_a_read_that_keeps_failing_names_the_store(cluster, proxy, bucket, fault, error):
    url = bucket.create("x", A, 16)
    x = dm.load(url)
    fail_chunks(proxy, "GET", fault, "/c/1/1")
    with pytest.raises(error, match=f"cannot read c/1/1 at {url}"):
        x.compute(**cluster.options)


def test_a_bucket_that_goes_during_a_run_is_not_read_as_the_fill_value(cluster, proxy, bucket):
    x = dm.load(bucket.create("x", A, 16))
    proxy.reset(lambda request: 404 if any(each.is_chunk for each in proxy.started) else None)
    with pytest.raises(dm.FormatError, match="deleted while it was being read"):
        x.compute(**cluster.options)


@pytest.mark.parametrize("method", ["GET", "PUT"])
def test_a_request_that_is_never_answered_ends_in_a_time_out(cluster, proxy, bucket, method):
    url = bucket.create("x", A, 32)
    is_over = threading.Event()

    def rule(request):
        if request.method == method and request.path.endswith("/c/0/0"):
            is_over.wait(60)
            return RESET

    proxy.reset(rule)
    with zarr.config.set({"async.timeout": 5}), pytest.raises(TimeoutError, match=rf"c/0/0 at {bucket / ''}.*in 5 s"):
        dm.load(url).to_zarr(bucket / "y", **cluster.options)
    is_over.set()
    assert all(key.startswith("x/") for key in bucket.list_keys())
    assert proxy.wait_until(lambda: not proxy.in_flight)


# Writing


@pytest.mark.parametrize(("shape", "dtype"), [((), "bool"), ((0, 3), "uint8"), ((5, 1, 20), "complex64")], ids=str)
def test_any_shape_and_dtype_is_written_and_replaced(cluster, bucket, shape, dtype):
    array = sample(shape, dtype)
    dm.asarray(array).T.to_zarr(bucket / "x", **cluster.options)
    bucket.assert_holds_only("x", array.T)
    dm.load(bucket / "x")[None].to_zarr(bucket / "x", overwrite=True, **cluster.options)
    bucket.assert_holds_only("x", array.T[None])


def test_workers_have_many_writes_in_flight_and_the_metadata_comes_last(cluster, proxy, bucket):
    array = sample((128, 128))
    plan = dm.plan(dm.asarray(array) + 1, into=bucket / "x", **cluster.options)
    hold_until_in_flight(proxy, "PUT", 16 * WORKERS)
    run = plan.run()
    assert proxy.most_in_flight == 16 * WORKERS
    writes = [request.path for request in proxy.started if request.method in ("PUT", "COPY")]
    assert [path for path in writes if path.endswith("zarr.json")] == writes[-1:]
    assert not any(request.is_chunk and request.method != "PUT" for request in proxy.started)
    assert_as_planned(plan, run)
    bucket.assert_holds_only("x", array + 1)
    cluster.check(-run.results[0], -array - 1)


def test_chunks_leave_the_device_in_the_calling_thread(bucket, monkeypatch):
    threads = []
    monkeypatch.setattr(
        "daskmap.io.zarr.targets.to_device", lambda array, gpu: threads.append(threading.get_ident()) or array
    )
    dm.asarray(A).to_zarr(bucket / "x", machine=ONE_DEVICE, spread=True)
    assert threads == [threading.get_ident()] * bucket.open("x").nchunks


@pytest.mark.parametrize("layout", LAYOUTS.values(), ids=LAYOUTS)
def test_overwriting_takes_overwrite_and_may_read_the_old_store(cluster, bucket, layout):
    url = bucket.create("x", A, 16, **layout)
    with pytest.raises(FileExistsError, match="overwrite=True"):
        dm.asarray(B).to_zarr(url, **cluster.options)
    (dm.load(url) @ B).to_zarr(url, overwrite=True, **cluster.options)
    bucket.assert_holds_only("x", A @ B)


def test_a_failed_run_leaves_no_store_and_harms_none(cluster, bucket):
    bucket.create("old", A, 32)
    before = bucket.contents()
    for name in ("old", "new"):
        with pytest.raises(ZeroDivisionError):
            dm.from_function(fails_late, 4000, float).to_zarr(bucket / name, True, memory=16_000, **cluster.options)
    assert bucket.contents() == before


def test_a_refused_chunk_names_the_store_and_no_slow_chunk_outlasts_the_clean_up(cluster, proxy, bucket):
    def has_cleaned_up():
        return any(each.method == "DELETE" and "writing" in each.path for each in proxy.finished)

    def rule(request):
        if request.method == "PUT" and request.path.endswith("/c/0/0"):
            proxy.wait_until(lambda: proxy.in_flight > 16)
            return 403
        if request.method == "PUT" and request.is_chunk:
            # A clean-up that did not wait for this chunk would set it free.
            proxy.wait_until(has_cleaned_up, 3)

    proxy.reset(rule)
    with pytest.raises(PermissionError, match=f"cannot write c/0/0 at {bucket / 'x'}"):
        dm.asarray(sample((128, 128))).to_zarr(bucket / "x", **cluster.options)
    assert proxy.in_flight == 0
    assert bucket.list_keys() == []
    proxy.reset()
    dm.asarray(A).to_zarr(bucket / "x", **cluster.options)
    bucket.assert_holds_only("x", A)


def test_what_a_killed_client_leaves_opens_as_nothing_and_blocks_no_retry(proxy, bucket):
    script = f"""
import os, numpy, daskmap
def make(slices):
    return os._exit(9) if slices[0].stop == 4000 else numpy.ones(slices[0].stop - slices[0].start)
options = {local_s3.storage_options(proxy.server_port)}
daskmap.from_function(make, 4000, float).to_zarr("{bucket / "x"}", memory=16_000, storage_options=options)
"""
    assert subprocess.run([sys.executable, "-c", script]).returncode == 9
    assert any(key.startswith("x/c/") for key in bucket.list_keys())
    with pytest.raises(dm.FormatError, match="not a finished Zarr array"):
        dm.load(bucket / "x")
    dm.asarray(A).to_zarr(bucket / "x")
    bucket.assert_holds_only("x", A)


def test_a_copy_that_fails_leaves_the_new_store_whole_and_says_where(proxy, bucket):
    url = bucket.create("x", A, 32)
    fail_chunks(proxy, "COPY", 403)
    with pytest.raises(PermissionError) as failure:
        dm.asarray(B).to_zarr(url, overwrite=True)
    with pytest.raises(dm.FormatError, match="not a finished Zarr array"):
        dm.load(url)
    staged = re.search(r"whole at (\S+),", failure.value.__notes__[0])[1]
    proxy.reset()
    dm.load(staged).to_zarr(url)
    bucket.assert_holds_only("x", B)


def test_a_store_that_lacks_a_chunk_gets_no_metadata(proxy, bucket):
    def rule(request):
        if "list-type" in request.path and "x/c/0/0" in bucket.list_keys():
            bucket.files.rm_file(bucket / "x/c/0/0")

    proxy.reset(rule)
    with pytest.raises(dm.DaskmapError, match="the client finds"):
        dm.asarray(A).to_zarr(bucket / "x", spread=True)
    assert bucket.list_keys() == []


def test_nothing_but_a_zarr_array_is_ever_deleted(bucket):
    bucket.files.pipe({bucket / "thesis/final.tex": b"years", bucket / "figures/1": b"a name like a chunk's"})
    zarr.open_group(bucket / "group", storage_options=bucket.options)
    zarr.open_group(bucket / "old", zarr_format=2, storage_options=bucket.options)
    bucket.create("x2", A, 32)
    before = bucket.contents()
    for name in ("thesis", "thesis/final.tex", "figures", "group", ""):
        with pytest.raises(FileExistsError, match="will not be replaced"):
            dm.asarray(A).to_zarr(bucket / name, overwrite=True)
        with pytest.raises(FileExistsError, match="not a checkpoint"):
            dm.asarray(A).persist(checkpoint=bucket / name)
    with pytest.raises(ValueError, match="Zarr 2 group"):
        dm.asarray(A).persist(checkpoint=bucket / "old/x")
    assert bucket.contents() == before
    dm.asarray(A).to_zarr(bucket / "x")
    bucket.files.pipe(bucket / "x/notes.txt", b"mine")
    dm.asarray(B).to_zarr(bucket / "x", overwrite=True)
    assert bucket.contents().items() >= (before | {"x/notes.txt": b"mine"}).items()


def test_a_missing_bucket_or_permission_is_found_before_any_work(bucket, tmp_path):
    tensor = dm.from_function(logged(tmp_path), 100, float)
    for use in (dm.load, tensor.to_zarr, lambda url: tensor.persist(checkpoint=url)):
        with pytest.raises(FileNotFoundError, match="the bucket of s3://absent/x does not exist"):
            use("s3://absent/x")
    with pytest.raises(PermissionError, match=bucket / "x"):
        dm.load(bucket / "x", storage_options={"anon": True})
    bucket.let_anyone_read()
    with pytest.raises(PermissionError, match=f"cannot write .* at {bucket / 'x'}"):
        tensor.to_zarr(bucket / "x", storage_options={"anon": True})
    assert count(tmp_path) == 0


def test_a_missing_s3fs_is_named_with_the_remedy():
    script = "import sys, daskmap; sys.modules['s3fs'] = None; daskmap.ones(3).to_zarr('s3://bucket/x')"
    errors = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True).stderr
    assert re.search(r"ImportError: s3://bucket/x needs .*daskmap\[s3\]", errors)


def test_workers_that_have_used_s3_leave_no_connection_open(proxy, bucket, tmp_path):
    options = local_s3.storage_options(proxy.server_port)
    (tmp_path / "program.py").write_text(f"""
import daskmap
if __name__ == "__main__":
    with daskmap.local_cluster(1, 1):
        daskmap.ones(3).to_zarr("{bucket / "x"}", storage_options={options})
        print(daskmap.load("{bucket / "x"}", storage_options={options}).sum().compute())
""")
    outcome = subprocess.run([sys.executable, tmp_path / "program.py"], capture_output=True, text=True)
    assert outcome.stdout == "3.0\n"
    assert "Unclosed" not in outcome.stderr


def test_storage_options_reach_the_workers_and_are_never_shown(cluster, proxy, bucket):
    options = fsspec.config.conf.pop("s3")
    fsspec.config.conf["s3"] = {}
    with pytest.raises(PermissionError):
        dm.asarray(A).to_zarr(bucket / "x", **cluster.options)
    dm.asarray(A).to_zarr(bucket / "x", storage_options=options, **cluster.options)
    x = dm.load(bucket / "x", storage_options=options)
    plan, run = cluster.run([-x])
    assert_same(run.results[0], -A)
    fail_chunks(proxy, "GET", 403)
    with pytest.raises(PermissionError) as failure:
        x.compute(**cluster.options)
    shown = [repr(x), x._repr_html_(), repr(plan), plan._repr_html_(), plan.to_json()]
    shown += traceback.format_exception(failure.value)
    assert not [text for text in shown if KEY in text or SECRET in text]


def test_a_password_in_a_url_is_never_shown(proxy, bucket):
    url = f"http://me:hunter2@127.0.0.1:{proxy.server_port}/{bucket.name}/x"
    proxy.reset(lambda request: 403)
    with pytest.raises(OSError, match=f"127.0.0.1:{proxy.server_port}/{bucket.name}/x") as failure:
        dm.load(url)
    assert "hunter2" not in "".join(traceback.format_exception(failure.value))
    assert "hunter2" not in dm.plan(A, into=url).to_json()


# Lost workers


def kill_one(client):
    address, process = min(client.run(os.getpid).items())
    os.kill(process, signal.SIGKILL)
    eventually(lambda: address not in client.nthreads())
    client.wait_for_workers(WORKERS, timeout=60)


def test_checkpoints_replace_each_other_and_a_lost_chunk_is_an_error(cluster, bucket):
    url = bucket / "state"
    x = dm.asarray(A).T.persist(checkpoint=url, **cluster.options)
    cluster.check(-dm.load(url), -A.T)
    dm.persist(x + 1, x.sum(), checkpoint=url, **cluster.options)
    group = bucket.open("state")
    assert_same(group["0"][...], A.T + 1)
    assert_same(dm.load(f"{url}/1").compute(), A.sum())
    assert {key.split("/")[1] for key in bucket.list_keys()} == {"0", "1", "zarr.json"}
    bucket.files.rm_file(f"{url}/0/c/1/0")
    with pytest.raises(dm.FormatError, match=f"chunk c/1/0 of {url}/0 is missing"):
        dm.load(f"{url}/0").compute(**cluster.options)


def test_lost_tiles_are_read_from_a_checkpoint_unless_it_has_changed(cluster, proxy, bucket):
    saved = (dm.asarray(A).T + 1).persist(checkpoint=bucket / "saved", **cluster.options)
    stale = (dm.asarray(A) + 2).persist(checkpoint=bucket / "stale", **cluster.options)
    (dm.asarray(A) + 3).persist(checkpoint=bucket / "stale", **cluster.options)
    gc.collect()
    kill_one(cluster.client)
    proxy.reset()
    assert_same(saved.compute(), A.T + 1)
    assert any(request.is_chunk for request in proxy.started)
    with pytest.raises(dm.WorkerLost, match="stale has changed"):
        stale.compute()


def test_a_write_outlasts_a_worker_that_dies_with_requests_in_flight(cluster, proxy, bucket):
    array = sample((128, 128))
    is_killed = threading.Event()
    proxy.reset(lambda request: request.is_chunk and is_killed.wait(60) and None)
    with pytest.warns(RuntimeWarning, match="worker"), ThreadPoolExecutor(1) as pool:
        writing = pool.submit(dm.asarray(array).to_zarr, bucket / "x", **cluster.options)
        assert proxy.wait_until(lambda: proxy.in_flight == 16 * WORKERS)
        kill_one(cluster.client)
        is_killed.set()
        writing.result()
    bucket.assert_holds_only("x", array)


@pytest.mark.filterwarnings("ignore:Consolidated metadata")
def test_xarray_writes_appends_and_reads_through_the_workers(client, bucket, proxy):
    options = {"client": client, "spread": True}
    dataset = xarray.Dataset({"a": (("t", "x"), A), "b": ("t", A[:, 0])})
    lazy = dataset.chunk(chunked_array_type="daskmap")
    encoding = {"a": {"chunks": (4, 8), "shards": (8, 16)}}
    lazy.isel(t=slice(21)).to_zarr(bucket / "d", encoding=encoding, chunkmanager_store_kwargs=options)
    lazy.isel(t=slice(21, None)).to_zarr(bucket / "d", append_dim="t", chunkmanager_store_kwargs=options)
    dm.asarray(-A).to_zarr(bucket / "d/c", dimension_names=("t", "x"), **options)
    expected = dataset.assign(c=-dataset.a)
    opened = xarray.open_zarr(bucket / "d", chunked_array_type="daskmap")
    xarray.testing.assert_identical(opened.compute(**options), expected)

    fail_chunks(proxy, "PUT", 403)
    with pytest.raises(PermissionError, match="have been deleted: d"):
        lazy.rename(a="d")[["d"]].to_zarr(bucket / "d", mode="a", chunkmanager_store_kwargs=options)
    xarray.testing.assert_identical(xarray.open_zarr(bucket / "d", chunks=None), expected)
