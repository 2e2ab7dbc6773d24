"""Plans for GPU workers: their links, their hosts' memory, and what loading tiles costs. No GPU is needed."""

from dataclasses import replace

import ml_dtypes
import numpy as np
import pytest
from arrays import sample
from places import Place

import daskmap as dm
from daskmap.runtime.cluster.status import WorkerStatus
from daskmap.runtime.cluster.workers.devices import devices_of
from daskmap.runtime.cluster.workers.hardware import GpuInfo, Links
from daskmap.runtime.cluster.workers.setup import WorkerInfo
from daskmap.topology import Host

GIB = 1 << 30
NVLINK = Links(has_peers=True, rdma_ports=(), has_verbs=False, has_rdmacm=False, has_nvlink=True)
RDMA = replace(NVLINK, rdma_ports=("mlx5_0:1",), has_verbs=True)


def cluster_of(nodes, gpus, links=None, pods=False, host_memory=32 * GIB):
    """As daskmap sees such workers. `links` are those of UCX."""
    workers = {}
    for node, rank in np.ndindex(nodes, gpus):
        name, host = f"{node}-{rank}", f"pod{node}-{rank}" if pods else f"node{node}"
        described = WorkerInfo(
            name, f"node{node}", host, (0,), 1, host_memory, True, GpuInfo(name, "H100", 80 * GIB), None
        )
        workers[f"{'ucx' if links else 'tcp'}://{name}"] = replace(described, ucx_links=links) if links else described
    reports = {address: WorkerStatus(address, address, 0, 0, False) for address in workers}
    return dm.Machine._of(devices_of(workers, reports).topology)


@pytest.mark.parametrize(
    ("links", "pods", "within", "between"),
    [
        (None, False, 1e9, 1e9),
        (NVLINK, False, 300e9, 1e9),
        (RDMA, False, 300e9, 100e9),
        (replace(RDMA, has_nvlink=False), False, 25e9, 100e9),
        (replace(NVLINK, has_ipc=False), False, 1e9, 1e9),
        (replace(NVLINK, has_peers=False), True, 1e9, 1e9),
        (replace(RDMA, has_peers=False), True, 25e9, 100e9),
    ],
    ids=["TCP", "pip's UCX", "RDMA", "PCIe", "no IPC", "a Pod for each GPU", "such Pods with RDMA"],
)
def test_links_have_the_speed_of_what_really_carries_them(links, pods, within, between):
    rates = cluster_of(2, 4, links, pods)._topology.rates
    assert (rates.intra_node_bandwidth, rates.inter_node_bandwidth) == (within, between)


def test_over_tcp_a_product_stays_on_one_gpu():
    product = dm.random((16384, 16384)) @ dm.random((16384, 16384))
    assert dm.plan(product, machine=cluster_of(1, 8)).intra_node_bytes == 0
    assert dm.plan(product, machine=cluster_of(1, 8, NVLINK)).intra_node_bytes > 0


def host_bytes(plan):
    return plan._summary.schedule.host_bytes


def large(*shape):
    """An array on the client that takes no memory."""
    return dm.asarray(np.broadcast_to(1.0, shape), name="large")


def test_tiles_that_are_made_or_read_in_blocks_take_little_of_the_host():
    machine, shape = cluster_of(1, 1), (50_000, 50_000)
    assert host_bytes(dm.plan((dm.random(shape) * 2).sum(), machine=machine)) == 0
    assert 0 < host_bytes(dm.plan(dm.from_function(np.ones, shape, float).sum(), machine=machine)) < GIB / 4


def test_an_upload_that_would_kill_the_worker_is_refused():
    with pytest.raises(dm.DoesNotFit, match=r"needs 29\.8 GiB of a GPU worker's host memory.*\n.*load\(\)"):
        dm.plan(large(50_000, 80_000).sum(), machine=cluster_of(1, 1))


def test_a_download_that_would_kill_the_worker_is_refused():
    with pytest.raises(dm.DoesNotFit, match="host memory"):
        dm.plan(dm.random((50_000, 80_000)), into="client", machine=cluster_of(1, 1))


def test_an_upload_is_shared_among_enough_workers():
    machine = cluster_of(1, 4, host_memory=8 * GIB)
    plan = dm.plan(large(40_000, 40_000).max(0) + large(40_000, 2)[:, 0], machine=machine)
    assert 2.9 * GIB < host_bytes(plan) <= machine._topology.host.memory
    assert "of a worker's host memory" in repr(plan)


def test_over_tcp_pieces_are_cut_to_suit_the_host():
    product = dm.symbol((60_000, 60_000)) @ dm.symbol((60_000, 60_000))
    roomy, tight = (cluster_of(1, 4, host_memory=size * GIB) for size in (512, 5))
    assert host_bytes(dm.plan(product, machine=roomy)) > tight._topology.host.memory
    assert 0 < host_bytes(dm.plan(product, machine=tight)) <= tight._topology.host.memory
    assert host_bytes(dm.plan(product, machine=cluster_of(1, 4, NVLINK, host_memory=8 * GIB))) == 0


def test_a_plan_that_the_host_binds_runs_as_planned_and_can_be_saved():
    a = sample((96, 96))
    (kept,) = dm.persist(a, machine=dm.Machine(2, 2), spread=True)
    machine = dm.Machine._of(replace(dm.Machine(2, 2)._topology, host=Host(50_000, relays_pieces=True)))
    plan, run = Place(machine=machine).run([(kept @ kept.T).sum(1)])
    np.testing.assert_array_equal(run.results[0], (a @ a.T).sum(1))
    assert 0 < host_bytes(plan) <= 50_000
    assert host_bytes(dm.Plan.from_json(plan.to_json())) == host_bytes(plan)


def test_making_and_loading_tiles_takes_time():
    shape, machine = (50_000, 50_000), dm.Machine(1, 1)
    resident, constant, random, function = (
        dm.plan(x.sum(), machine=machine).seconds
        for x in (dm.symbol(shape), dm.zeros(shape), dm.random(shape), dm.from_function(np.ones, shape, float))
    )
    assert constant - resident == pytest.approx(20e9 / 2.5e12, rel=0.1)
    assert random - constant == pytest.approx(2.5e9 * 200 / 50e12, rel=0.1)
    assert function - resident == pytest.approx(20e9 / 10e9, rel=0.1)


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
def test_products_in_half_precision_are_planned_at_the_tensor_cores_rate(dtype):
    half, double = (dm.symbol((40_000, 40_000), each) for each in (dtype, float))
    fast, slow = (dm.plan(x @ x, machine=dm.Machine(1, 1)).seconds for x in (half, double))
    assert 11 < slow / fast < 14
