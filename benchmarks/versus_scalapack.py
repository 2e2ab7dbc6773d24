"""A float64 product and a chain of three, beside ScaLAPACK's pdgemm on two MPI ranks and JAX on two processes.

Each side has two processes of one thread on this host, and starts from operands that are cut evenly and have no copies.
A time is the best of the repeats. daskmap's covers building the expression, `persist` and `wait`. ScaLAPACK's is that
of its best grid and block size, into memory that is already touched, and JAX's that of its best sharding.

To install the peers:

    micromamba create -y -p MPI -c conda-forge scalapack mpich "libblas=*=*openblas"
    python -m venv JAX && JAX/bin/pip install jax
"""

import argparse
import contextlib
import functools
import operator
import os
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
from cluster_timing import timed
from peer_products import CASES, probe, read_reports
from printing import print_host, print_row

import daskmap as dm

HERE = Path(__file__).parent
PEER_SECONDS = 3600
"""A peer that takes longer than this is ended."""
ONE_THREAD = {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}
NO_NETWORK = {"UCX_TLS": "self,sm", "FI_PROVIDER": "tcp", "FI_TCP_IFACE": "lo"}
"""MPI's ranks speak through shared memory, and listen on loopback at most."""


def run_together(commands, environment):
    """Run the commands at once, and raise if one fails. None outlives this call."""
    with contextlib.ExitStack() as stack:
        processes = []
        for command in commands:
            process = subprocess.Popen(list(map(str, command)), env=os.environ | environment, stdout=subprocess.DEVNULL)
            stack.enter_context(process)
            stack.callback(process.terminate)
            processes.append(process)
        for process in processes:
            if process.wait(PEER_SECONDS):
                raise subprocess.CalledProcessError(process.returncode, process.args)


def scalapack_trials(prefix, size, repeats, blocks):
    with tempfile.TemporaryDirectory() as folder:
        launcher = [prefix / "bin/mpiexec.gforker", "-n", 2]
        rank = [sys.executable, HERE / "peer_scalapack.py", prefix / "lib/libscalapack.so", folder, size, repeats]
        run_together([[*launcher, *rank, *blocks]], ONE_THREAD | NO_NETWORK)
        return read_reports(folder)


def jax_trials(prefix, size, repeats):
    with socket.create_server(("127.0.0.1", 0)) as server:
        _, port = server.getsockname()
    with tempfile.TemporaryDirectory() as folder:
        command = [prefix / "bin/python", HERE / "peer_jax.py", folder, size, repeats, port]
        environment = {"JAX_PLATFORMS": "cpu"}
        run_together([[*command, rank] for rank in range(2)], ONE_THREAD | environment)
        return read_reports(folder)


def even_operand(number, size):
    tensor = dm.random((size, size), seed=number).persist(spread=True)
    holders = tensor._view.value.wait_for_tiles().layout.holders
    assert sorted(holders) == [(0,), (1,)], "each worker holds half, and nothing more"
    return tensor


def persist_chain(factors):
    return functools.reduce(operator.matmul, factors).persist()


def daskmap_trials(size, repeats):
    """It does not use `jit`, which would copy the operands to where the product reads them."""
    trials = {}
    with dm.local_cluster(devices_per_node=2, threads_per_worker=1) as client:
        operands = [even_operand(number, size) for number in range(max(CASES.values()))]
        for case, count in CASES.items():
            start = functools.partial(persist_chain, operands[:count])
            probed = (start() @ probe(size)).compute()
            trials[case] = min(timed(client, start, dm.wait) for _ in range(repeats)), probed
    return trials


def is_installed(name, flag, prefix, *files):
    """Say plainly if a peer is absent."""
    missing = [file for file in files if prefix is None or not (prefix / file).exists()]
    if missing:
        reason = f"{flag} is not given" if prefix is None else f"{prefix / missing[0]} does not exist"
        print(f"{name} is NOT measured: {reason}. --help says how to install it.\n")
    return not missing


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--mpi", type=Path, help="the environment that has ScaLAPACK and MPICH")
    parser.add_argument("--jax", type=Path, help="the virtual environment that has JAX")
    parser.add_argument("--size", type=int, default=4096)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--blocks", type=int, nargs="+", default=[128, 256, 512, 2048], help="ScaLAPACK's block sizes")
    arguments = parser.parse_args()
    size, repeats = arguments.size, arguments.repeats
    print_host()
    peers = {}
    if is_installed("ScaLAPACK", "--mpi", arguments.mpi, "lib/libscalapack.so", "bin/mpiexec.gforker"):
        peers["ScaLAPACK"] = scalapack_trials(arguments.mpi, size, repeats, arguments.blocks)
    if is_installed("JAX", "--jax", arguments.jax, "bin/python"):
        peers["JAX"] = jax_trials(arguments.jax, size, repeats)
    ours = daskmap_trials(size, repeats)

    print_row(f"{size}²", "library", "s", "daskmap / it", "its best of those tried", heading=True)
    for case, (seconds, probed) in ours.items():
        print_row(case, "daskmap", f"{seconds:.3f}", "", "")
        for name, all_trials in peers.items():
            trials = [trial for trial in all_trials if trial["case"] == case]
            for trial in trials:
                np.testing.assert_allclose(probed, trial["probed"], rtol=1e-11)
            best = min(trials, key=operator.itemgetter("seconds"))
            print_row(case, name, f"{best['seconds']:.3f}", seconds / best["seconds"], best["how"])


if __name__ == "__main__":
    main()
