"""From a login node, asks SLURM for whole nodes, starts a worker for each GPU, and multiplies two matrices.

The scheduler runs on this host. For example:

    python with_jobqueue.py --nodes 2 --gpus 4 --cores 32 --memory 256GiB --interface ib0
"""

import argparse

import numpy as np
from dask_jobqueue import SLURMCluster
from distributed import Client

import daskmap as dm


def slurm_cluster(gpus, cores, memory, protocol, **options):
    """Each job is one node, with `gpus`, `cores` and `memory`."""
    directives = ["--exclusive", "--propagate=NONE"]  # RDMA needs more locked memory than a login node allows.
    if gpus:
        directives.append(f"--gpus-per-node={gpus}")
        options |= {"worker_command": "dask_cuda.cli", "worker_extra_args": ["--preload", "daskmap.preload"]}
    else:  # Or UCXX spins on a core that kernels need.
        options["job_script_prologue"] = ["export UCXPY_PROGRESS_MODE=thread UCXPY_ENABLE_PYTHON_FUTURE=1"]
    if protocol == "tls":
        options |= {"security": True, "shared_temp_directory": "."}  # Makes a certificate for this cluster alone.
    return SLURMCluster(
        processes=gpus or 1,
        cores=gpus or cores,  # To dask-jobqueue, the workers' threads.
        job_cpu=cores,
        memory=memory,
        protocol=f"{protocol}://",
        job_extra_directives=directives,
        scheduler_options={"dashboard_address": "127.0.0.1:0"},
        **options,
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    parser.add_argument("--nodes", type=int, default=2, help="one job each")
    parser.add_argument("--gpus", type=int, default=4, help="of each node; 0 for CPU workers")
    parser.add_argument("--cores", type=int, default=16, help="of each node")
    parser.add_argument("--memory", default="64GiB", help="of each node")
    parser.add_argument("--protocol", choices=["ucx", "tcp", "tls"], default="ucx", help="for tiles and messages")
    parser.add_argument("--interface", help="such as ib0")
    parser.add_argument("--queue", help="the partition")
    parser.add_argument("--account", help="to charge")
    parser.add_argument("--walltime", default="00:30:00", help="of each job")
    options = vars(parser.parse_args())
    nodes = options.pop("nodes")

    a, b = np.random.default_rng(0).random((2, 1024, 1024))
    with slurm_cluster(**options) as cluster, Client(cluster) as client:
        cluster.scale(jobs=nodes)
        client.wait_for_workers(nodes * (options["gpus"] or 1), timeout="1 hour")
        plan = dm.plan(dm.matmul(a, b), into="client", spread=True)  # So small a product would stay on one device.
        run = plan.run()
    np.testing.assert_allclose(run.results[0], a @ b)
    print(plan, run, "The product is NumPy's.", sep="\n")


if __name__ == "__main__":
    main()
