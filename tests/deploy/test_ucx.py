"""Real UCX, without a GPU."""

import sys

from demo import assert_mp2_crossed_nodes
from paths import EXAMPLES, ROOT
from product import product_on
from services import HEAD, MARKS, output_of, python, services

import daskmap as dm
from daskmap.runtime.cluster.workers.ucx import NO_SPIN_ENVIRONMENT

pytestmark = MARKS


def test_the_mp2_example_runs_over_ucx():
    printed = output_of(sys.executable, EXAMPLES / "mp2.py", "--protocol", "ucx")
    assert_mp2_crossed_nodes(printed, devices=4)
    assert "over ucx://" in printed


def test_a_cluster_started_by_hand_computes_and_is_examined_and_measured(tmp_path):
    env = {"DASK_SCHEDULER_ADDRESS": f"ucx://{HEAD}:8786"} | NO_SPIN_ENVIRONMENT
    with services() as start:
        start("dask", "scheduler", "--protocol", "ucx", "--host", HEAD, "--dashboard-address", "127.0.0.1:0", env=env)
        for node, count in (("a", 2), ("b", 1)):
            options = "--host", HEAD, "--nworkers", count, "--nthreads", 1
            start("dask", "worker", *options, env=env | {"DASKMAP_NODE": node})
        assert "devices_per_node=(2, 1)" in product_on(3, env)
        examined = output_of("daskmap", "doctor", env=env)
        output_of("daskmap", "calibrate", env=env, cwd=tmp_path)
    assert "tiles within nodes: ucx (tcp/net0)" in examined
    assert "tiles between nodes: ucx (tcp/net0)" in examined
    assert dm.Machine.load(tmp_path / "machine.json").devices_per_node == (2, 1)


KILLING = """
import os, signal, numpy as np, daskmap as dm

def box(slices):
    if slices[0].start and not os.path.exists("killed"):
        open("killed", "w").close()
        os.kill(os.getpid(), signal.SIGKILL)
    return np.ones((400, 400))[slices]

with dm.local_cluster(2, 1, protocol="ucx"):
    a = dm.from_function(box, (400, 400), float)
    print("sum", (a @ a.T @ a).sum().compute(spread=True))
"""


OTHER_UCX = {"LD_LIBRARY_PATH": str(ROOT / ".tools/ucx/lib"), "RAPIDS_LIBUCX_PREFER_SYSTEM_LIBRARY": "true"}


def test_only_conda_forges_ucx_is_found_to_have_rdma():
    code = "from daskmap.runtime.cluster.workers import ucx; print(sorted(ucx.modules() & {'cuda', 'ib', 'rdmacm'}))"
    assert "['cuda']" in python(code)
    assert "['cuda', 'ib', 'rdmacm']" in python(code, env=OTHER_UCX)


def test_a_run_on_conda_forges_ucx_outlives_a_killed_worker(tmp_path):
    assert f"sum {400.0**4}" in python(KILLING, cwd=tmp_path, env=OTHER_UCX)
    assert (tmp_path / "killed").exists()


def test_a_product_runs_while_ucxx_spins_as_it_does_for_gpu_workers():
    env = {"DASK_SCHEDULER_ADDRESS": f"ucx://{HEAD}:8790"}
    with services() as start:
        start("dask", "scheduler", "--protocol", "ucx", "--port", 8790, "--dashboard-address", "127.0.0.1:0")
        for node in "ab":
            start("dask", "worker", "--no-nanny", "--nthreads", 1, env=env | {"DASKMAP_NODE": node})
        assert "nodes=2" in product_on(2, env)
        assert "Note: UCXX spins" in output_of("daskmap", "doctor", env=env)
