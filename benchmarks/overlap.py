"""How much of a slow transfer hides behind a product, on two nodes of one worker each. Needs root.

In one case a 400 Mbit link carries half of an operand each way. In the other, each worker reads its half of an operand
from a file at that speed. The sizes follow the calibration, so that the transfer and the product take about equally
long. Each is timed alone, then both together without overlap and with it. A time is the best of the repeats.
"""

import argparse
import contextlib
import math
import tempfile
import time
import warnings
from pathlib import Path

import numpy as np
from cluster_timing import timed
from namespaces import enter_a_namespace, two_nodes
from printing import print_host, print_row
from regimes import NO_OVERLAP

import daskmap as dm
from daskmap.runtime.cluster.admin.calibration import calibrate

MEGABITS = 400
STORAGE_BANDWIDTH = MEGABITS * 1e6 / 8


def throttle_files(bandwidth):
    """Make this worker wait for each block of a .npy file for as long as storage of this bandwidth would take."""
    from daskmap.io.npy import NpySource

    open_reader = NpySource._open_reader

    @contextlib.contextmanager
    def open_slow_reader(source):
        def read_slowly(slices):
            block = read(slices)
            time.sleep(block.nbytes / bandwidth)
            return block

        with open_reader(source) as read:
            yield read_slowly

    NpySource._open_reader = open_slow_reader


class Bench:
    """Times programs on one calibrated cluster."""

    def __init__(self, client, repeats):
        self._client = client
        self._repeats = repeats
        self._topology = calibrate(client).topology
        self.rates = self._topology.rates

    def machine(self, **figures):
        return dm.Machine._of(self._topology, **figures)

    def balanced_extent(self, bandwidth):
        """Return with how many rows or columns an element must be multiplied for that to take as long as moving it."""
        return 256 * max(round(4 * self.rates.flop_rate / bandwidth / 256), 1)

    def resident(self, *tensors, **options):
        kept = dm.persist(*tensors, machine=self.machine(), **options)
        dm.wait(*kept)
        return kept

    def seconds(self, tensor, **options):
        def run():
            return timed(self._client, lambda: dm.persist(tensor, **options), lambda results: dm.wait(*results))

        return min(run() for _ in range(self._repeats))

    def product_seconds(self, a, b):
        """Return the time of the product from operands that lie where it needs them."""
        a, b = self.resident(a, b, used_in=dm.matmul(a, b), spread=True)
        plan = dm.plan(a @ b, machine=self.machine())
        assert plan.inter_node_bytes == 0
        return self.seconds(a @ b, machine=self.machine())

    def print_case(self, name, tensor, transfer_seconds, compute_seconds, **figures):
        serial_seconds = self.seconds(tensor, machine=self.machine(**figures, **NO_OVERLAP))
        seconds = self.seconds(tensor, machine=self.machine(**figures))
        plan = dm.plan(tensor, machine=self.machine(**figures))
        rounds = max(math.prod(mapping.rounds) for mapping in plan._summary.schedule.mappings)
        ratio = seconds / max(transfer_seconds, compute_seconds)
        print_row(name, transfer_seconds, compute_seconds, serial_seconds, seconds, plan.seconds, rounds, ratio)
        return plan


def check_product(bench, tensor, a, b, **figures):
    vector = np.linspace(0, 1, b.shape[1])
    (product,) = dm.persist(tensor, machine=bench.machine(**figures))
    np.testing.assert_allclose((product @ vector).compute(), a @ (b @ vector), rtol=1e-9)


def across_the_link(bench):
    size = bench.balanced_extent(bench.rates.inter_node_bandwidth)
    arrays = np.random.default_rng(0).random((2, size, size))
    compute_seconds = bench.product_seconds(*map(dm.asarray, arrays))
    a, b = bench.resident(*arrays, spread=True)
    # A very tall product wants all of B on each node, so placing B for it is the transfer alone.
    tall_product = dm.symbol((8 * size, size)) @ b
    transfer_seconds = bench.seconds(b, used_in=tall_product, machine=bench.machine(), spread=True)
    plan = bench.print_case(f"link, {size}³", a @ b, transfer_seconds, compute_seconds)
    assert plan.inter_node_bytes == b.nbytes
    check_product(bench, a @ b, *arrays)
    return [plan]


def from_storage(bench, directory):
    columns = bench.balanced_extent(STORAGE_BANDWIDTH)
    rng = np.random.default_rng(0)
    tall = rng.random((12_288, 2048))
    weights = rng.random((2048, columns))
    np.save(directory / "a.npy", tall)
    a = dm.load(directory / "a.npy")
    compute_seconds = bench.product_seconds(dm.asarray(tall), dm.asarray(weights))
    read_seconds = bench.seconds(a, machine=bench.machine(), spread=True)
    bandwidth = tall.nbytes / 2 / read_seconds

    b = dm.asarray(weights)
    (b,) = bench.resident(b, used_in=a @ b, spread=True)
    result_bytes = 8 * len(tall) * columns
    budgets = {"ample memory": "3 GiB", "memory for half of A": b.nbytes + (result_bytes + tall.nbytes // 2) // 2}
    plans = []
    for name, budget in budgets.items():
        figures = {"storage_bandwidth": bandwidth, "device_memory": budget}
        plans.append(bench.print_case(f"storage, {name}", a @ b, read_seconds, compute_seconds, **figures))
        check_product(bench, a @ b, tall, weights, **figures)
    return plans


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--plans", action="store_true", help="print the plans too")
    arguments = parser.parse_args()
    warnings.simplefilter("ignore")
    print_host()
    with two_nodes(workers_per_node=1, megabits=MEGABITS) as client, tempfile.TemporaryDirectory() as directory:
        bench = Bench(client, arguments.repeats)
        client.run(throttle_files, STORAGE_BANDWIDTH)
        print(bench.machine(), end="\n\n")
        times = "transfer alone, s", "product alone, s", "without overlap, s", "with overlap, s", "predicted, s"
        print_row("case", *times, "rounds", "with overlap / the longer alone", heading=True)
        plans = across_the_link(bench) + from_storage(bench, Path(directory))
    if arguments.plans:
        print("", *plans, sep="\n\n")


if __name__ == "__main__":
    enter_a_namespace()
    main()
