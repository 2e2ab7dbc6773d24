"""Two real nodes on one Linux host: network namespaces, joined by a slow link, each with its own cores.

The scheduler and the client sit in a third namespace and reach the nodes over links of their own, so the slow
link carries tiles alone. It needs root, and iproute2. No address here is reachable from outside the namespaces.
"""

import contextlib
import json
import os
import subprocess
import sys

from distributed import Client, LocalCluster

HEAD, NODES = "10.99.0.100", ("10.99.0.1", "10.99.0.2")
_INSIDE = "--inside-namespace"


def enter_a_namespace():
    """Start this script again with no network but its own. Mounts are private too, so nothing is left behind."""
    if _INSIDE not in sys.argv:
        os.execvp("unshare", ["unshare", "--net", "--mount", sys.executable, *sys.argv, _INSIDE])
    sys.argv.remove(_INSIDE)


def _run(command):
    return subprocess.run(command.split(), check=True, capture_output=True, text=True).stdout


def _wire(megabits):
    os.makedirs("/run/netns", exist_ok=True)
    _run("mount -t tmpfs tmpfs /run/netns")
    _run("ip link set lo up")
    _run(f"ip address add {HEAD}/32 dev lo")
    for node, address in enumerate(NODES):
        _run(f"ip netns add node{node}")
        _run(f"ip link add to{node} up type veth peer name control netns node{node}")
        for command in (
            "link set lo up",
            "link set control up",
            f"address add {address}/32 dev lo",
            f"route add {HEAD} dev control",
        ):
            _run(f"ip -n node{node} {command}")
        _run(f"ip route add {address} dev to{node}")
    _run("ip -n node0 link add slow mtu 9000 type veth peer name slow mtu 9000 netns node1")
    for node in range(2):
        _run(f"ip -n node{node} link set slow up")
    for node in range(2):
        _run(f"ip -n node{node} route add {NODES[1 - node]} dev slow")
        _run(f"tc -n node{node} qdisc add dev slow root tbf rate {megabits}mbit burst 256kb latency 400ms")


def link_bytes():
    """What the slow link's own counters have seen, in both directions."""
    (link,) = json.loads(_run("ip -n node0 -json -statistics link show slow"))
    return link["stats64"]["rx"]["bytes"] + link["stats64"]["tx"]["bytes"]


def _start_node(node, scheduler, workers):
    cores = sorted(os.sched_getaffinity(0))
    place = f"ip netns exec node{node} taskset --cpu-list {','.join(map(str, cores[node::2] or cores))}"
    options = f"--host {NODES[node]} --nworkers {workers} --nthreads 1 --memory-limit 4GiB --no-dashboard"
    command = [*place.split(), sys.executable, "-m", "dask", "worker", scheduler, *options.split()]
    return subprocess.Popen(command, env=os.environ | {"DASKMAP_NODE": f"node{node}"}, stderr=subprocess.DEVNULL)


@contextlib.contextmanager
def two_nodes(workers_per_node, megabits):
    _wire(megabits)
    with (
        LocalCluster(n_workers=0, host=HEAD, dashboard_address="127.0.0.1:0", silence_logs=50) as cluster,
        Client(cluster) as client,
    ):
        nodes = [_start_node(node, cluster.scheduler_address, workers_per_node) for node in range(2)]
        try:
            client.wait_for_workers(2 * workers_per_node, timeout=120)
            yield client
        finally:
            for process in nodes:
                process.terminate()
            for process in nodes:
                process.wait(60)
