"""One process of JAX's side of `versus_scalapack.py`, which starts it. It listens on loopback only."""

import argparse
import functools
import operator
import os
import time

import jax
import numpy as np
from jax.experimental.multihost_utils import sync_global_devices
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from jaxlib import _jax
from peer_products import CASES, matrix, probe, write_report

PROCESSES = 2
ROWS = PartitionSpec("x", None)
COLUMNS = PartitionSpec(None, "x")
LAYOUTS = {"all by rows": (ROWS, ROWS), "all by columns": (COLUMNS, COLUMNS), "rows by columns": (ROWS, COLUMNS)}
"""How the first matrix is cut, and how the others are."""


def connect(rank, port):
    """Join the other process. Every parameter is given, so that JAX does not look for a cloud around it."""
    cores = sorted(os.sched_getaffinity(0))
    os.sched_setaffinity(0, [cores[rank % len(cores)]])  # XLA starts a thread for each core that it may use.
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_enable_x64", True)
    jax.config.update("jax_cpu_collectives_implementation", "gloo")
    # JAX has no setting for Gloo's address, which would be that of the host's name.
    _jax.make_gloo_tcp_collectives = functools.partial(_jax.make_gloo_tcp_collectives, hostname="127.0.0.1")
    jax.distributed.initialize(
        coordinator_address=f"127.0.0.1:{port}",
        coordinator_bind_address=f"127.0.0.1:{port}",
        num_processes=PROCESSES,
        process_id=rank,
        local_device_ids=[0],
        cluster_detection_method="deactivate",
        initialization_timeout=60,
    )


@jax.jit
def chain(*factors):
    return functools.reduce(operator.matmul, factors)


def time_chain(factors, repeats):
    """Return the best time after compiling, and the result."""
    result = chain(*factors).block_until_ready()
    times = []
    for _ in range(repeats):
        del result
        sync_global_devices("start")
        start = time.perf_counter()
        result = chain(*factors).block_until_ready()
        times.append(time.perf_counter() - start)
    return min(times), result


def probe_own_part(result):
    probed = np.zeros(len(result))
    for shard in result.addressable_shards:
        rows, columns = shard.index
        if shard.replica_id == 0:
            probed[rows] += np.asarray(shard.data) @ probe(len(result))[columns]
    return probed


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder")
    for name in "size", "repeats", "port", "rank":
        parser.add_argument(name, type=int)
    arguments = parser.parse_args()
    connect(arguments.rank, arguments.port)
    mesh = Mesh(np.array(jax.devices()), ("x",))
    matrices = [matrix(number, arguments.size) for number in range(max(CASES.values()))]
    trials = []
    for how, (first, others) in LAYOUTS.items():
        factors = []
        for number, whole in enumerate(matrices):
            sharding = NamedSharding(mesh, others if number else first)
            factors.append(jax.make_array_from_callback(whole.shape, sharding, whole.__getitem__))
        for case, count in CASES.items():
            seconds, result = time_chain(factors[:count], arguments.repeats)
            trials.append({"case": case, "how": how, "seconds": seconds, "probed": probe_own_part(result).tolist()})
    write_report(arguments.folder, arguments.rank, trials)
    jax.distributed.shutdown()


if __name__ == "__main__":
    main()
