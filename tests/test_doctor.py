"""`daskmap doctor` names what is wrong with a host or a cluster."""

import contextlib
import json
import os
import re
import shutil
import signal
import socket
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest
from arrays import seq
from clusters import extra_worker, own_cluster
from distributed import Client, LocalCluster
from waiting import eventually

import daskmap as dm
from daskmap.cli import main
from daskmap.report.diagnosis import diagnose_cluster
from daskmap.runtime.cluster.admin.diagnostics import ClusterFacts, HostFacts, RouteFacts, WorkerFacts, local_versions
from daskmap.runtime.cluster.workers.hardware import Cuda, GpuInfo, Links
from daskmap.runtime.cluster.workers.setup import WorkerInfo


def test_it_finds_nodes_and_transport_by_address_or_file(client, capsys, tmp_path):
    (tmp_path / "scheduler.json").write_text(json.dumps({"address": client.scheduler.address}))
    for where in ([client.scheduler.address], ["--scheduler-file", str(tmp_path / "scheduler.json")]):
        assert main(["doctor", *where]) == 0
        printed = capsys.readouterr().out
        assert all(each in printed for each in ("node node0:", "node node1:", "No problem found.", *client.nthreads()))
        assert "tiles within nodes: tcp, on 2 tried\n  tiles between nodes: tcp, on 2 tried" in printed


@pytest.mark.slow
def test_without_a_scheduler_it_examines_this_host():
    printed = subprocess.check_output([sys.executable, "-m", "daskmap", "doctor"], text=True)
    assert f"daskmap {dm.__version__}" in printed


@pytest.mark.parametrize("timeout", ["soon", "0", "nan"])
def test_a_time_out_must_be_a_number_of_seconds(capsys, timeout):
    with pytest.raises(SystemExit):
        main(["doctor", "--timeout", timeout])
    assert re.search(f"{timeout} is not a (positive )?number of seconds", capsys.readouterr().err)


def test_a_scheduler_that_cannot_be_reached_is_an_error_in_time(capsys, tmp_path):
    (tmp_path / "damaged").write_text("{")
    with socket.create_server(("127.0.0.1", 0)) as silent:
        for where, reason in (
            ([f"127.0.0.1:{silent.getsockname()[1]}"], "cannot connect"),
            (["tls://127.0.0.1:1"], "needs --tls-ca-file"),
            (["nonsense://127.0.0.1"], "cannot connect"),
            (["--scheduler-file", str(tmp_path / "absent")], "No such file"),
            (["--scheduler-file", str(tmp_path / "damaged")], "not a file that `dask scheduler` wrote"),
        ):
            assert main(["doctor", *where, "--timeout", "0.3"]) == 2
            assert reason in capsys.readouterr().err


@pytest.mark.slow
def test_workers_without_this_daskmap_are_named_and_runs_are_refused(capsys, tmp_path):
    (tmp_path / "none").mkdir()
    (tmp_path / "none" / "daskmap.py").write_text("raise ModuleNotFoundError(name='daskmap')")
    shutil.copytree(Path(dm.__file__).parent, tmp_path / "old" / "daskmap")
    (tmp_path / "old" / "daskmap" / "release.py").write_text("VERSION = '0.0.1'")
    cases = {"none": ("daskmap is missing", "has no daskmap"), "old": ("has daskmap 0.0.1",) * 2}
    with (
        LocalCluster(n_workers=0, dashboard_address="127.0.0.1:0") as cluster,
        contextlib.closing(Client(cluster, set_as_default=False)) as client,
    ):
        for name, (finding, refusal) in cases.items():
            with extra_worker(client, env=os.environ | {"PYTHONPATH": str(tmp_path / name)}, cwd=tmp_path):
                assert main(["doctor", client.scheduler.address]) == 1
                assert finding in capsys.readouterr().out
                with pytest.raises(dm.DaskmapError, match=refusal):
                    dm.sum(seq(9)).compute(client=client)
            eventually(lambda: not client.nthreads())


HOST = HostFacts(
    Cuda(13000, 13020, 2), Links(True, ("mlx5_0:1",), True, True), ("cupy", "dask_cuda", "numba"), False, False
)
FAST = ("cuda_ipc/cuda", "rc_mlx5/mlx5_0:1")


def findings(protocol="ucx", lanes=FAST, uuids="abc", host=HOST, scheduler=None):
    """Of two GPU workers on one node, and one on another."""
    workers = {
        f"{protocol}://{n}": WorkerFacts(
            WorkerInfo(str(n), node, node, (0,), 1, None, True, uuid and GpuInfo(uuid, "H100", 2**36), None),
            host,
            has_pool=True,
            spins=False,
        )
        for n, (node, uuid) in enumerate(zip("xxy", uuids, strict=True))
    }
    first, *others = workers
    routes = tuple(RouteFacts(first, other, protocol, lanes) for other in others)
    cluster = ClusterFacts(
        f"{scheduler or protocol}://s", dict.fromkeys(workers, local_versions()), workers, {}, routes
    )
    return [f"{each.fault}. {each.remedy}" for each in diagnose_cluster(cluster, local_versions()) if each.is_problem]


@pytest.mark.parametrize(
    ("fault", "expected"),
    [
        ({}, []),
        ({"protocol": "tls"}, []),
        ({"uuids": "aac"}, ["2 workers share GPU a"]),
        ({"protocol": "tcp"}, ["take TCP, although there are direct links", "take TCP, although there are RDMA"]),
        ({"protocol": "tcp", "scheduler": "ucx"}, ["listens on TCP", "take TCP", "take TCP"]),
        ({"protocol": "tcp", "host": replace(HOST, wants_ucx=True)}, ["listens on TCP", "take TCP", "take TCP"]),
        ({"lanes": ("tcp/eth0", FAST[0])}, ["UCX does not use the RDMA ports"]),
        (
            {"lanes": FAST[:1], "host": replace(HOST, links=replace(HOST.links, has_verbs=False))},
            ["built without RDMA"],
        ),
        ({"lanes": FAST[1:]}, ["UCX does not use the direct links"]),
        ({"host": replace(HOST, cuda=Cuda(12040, 13020, 0)), "uuids": [None] * 3}, ["580 or later, or install"]),
        ({"host": replace(HOST, cuda=Cuda(13000, 13020, 0)), "uuids": [None] * 3}, ["sees no GPU"]),
        ({"host": replace(HOST, cuda=None), "uuids": [None] * 3}, ["has no CuPy"]),
        ({"host": replace(HOST, installed=("cupy", "dask_cuda"))}, ["numba is missing"]),
        ({"host": replace(HOST, is_unnamed_pod=True)}, ["spec.nodeName"]),
    ],
)
def test_each_fault_of_a_gpu_cluster_gets_its_finding_and_no_other(fault, expected):
    for finding, words in zip(findings(**fault), expected, strict=True):
        assert words in finding


@pytest.mark.slow
def test_a_cupy_that_cannot_be_imported_is_a_finding(tmp_path):
    (tmp_path / "cupy.py").write_text("raise ImportError('libcuda is damaged')")
    done = subprocess.run([sys.executable, "-m", "daskmap", "doctor"], cwd=tmp_path, capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (1, "")
    assert "CuPy cannot be imported (libcuda is damaged)" in done.stdout


@pytest.mark.slow
def test_a_stopped_worker_is_named_in_time(capsys, tmp_path):
    with own_cluster(1, 2) as client:
        address, process = client.run(os.getpid).popitem()
        os.kill(process, signal.SIGSTOP)
        try:
            assert main(["doctor", client.scheduler.address, "--timeout", "1"]) == 1
            assert main(["calibrate", client.scheduler.address, "--timeout", "1", "-o", str(tmp_path / "out")]) == 2
        finally:
            os.kill(process, signal.SIGCONT)
    printed = capsys.readouterr()
    assert "no answer in 2 s" in printed.out
    assert f"cannot measure worker {address}" in printed.err
