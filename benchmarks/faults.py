"""Kills a worker in mid-run, at a random task, in seeded runs of varied programs. The tests run the first few."""

import argparse
import os
import signal
import statistics
import tempfile
import time
import warnings
from dataclasses import dataclass
from pathlib import Path

import dask
import dask.array as da
import numpy as np
import zarr
from distributed import WorkerPlugin

import daskmap as dm
from daskmap.runtime.cluster.keys import run_of

WORKERS = 4
PATIENT = {"distributed.deploy.lost-worker-timeout": "1 hour"}
"""Otherwise LocalCluster closes a nanny whose worker happens to be dead again 15 s after it first died."""
PROGRAMS = {
    "product": ([(300, 280), (280, 260)], lambda xp, a, b: a @ b),
    "chain": ([(240, 250), (250, 240)], lambda xp, a, b: (a @ b) @ (a @ b + 1) @ a),
    "four-index": (
        [(18,) * 4, (18, 18)],
        lambda xp, e, c: xp.einsum("pqrs,pi,qj,rk,sl->ijkl", e, c, c, c, c, optimize=True),
    ),
    "MTTKRP": ([(50, 60, 70), (60, 16), (70, 16)], lambda xp, t, b, c: xp.einsum("ijk,jr,kr->ir", t, b, c)),
    "moves": ([(400, 300)], lambda xp, a: xp.roll(a, 7, 0).reshape(600, 200)[::2].T * 2),
    "statistics": ([(500, 200)], lambda xp, a: (a - a.max(0)).T @ (a - a.sum(0))),
    "Gram and sum": ([(900, 120)], lambda xp, a: (a.T @ a).sum() + a),
}


class Assassin(WorkerPlugin):
    """Kills the worker that first starts a task of this number, and leaves a mark so that it happens once."""

    name = "assassin"

    def __init__(self, task, mark):
        self.task, self.mark = task, Path(mark)

    def transition(self, key, start, finish, **details):
        if finish == "executing" and run_of(key) and key[2] == self.task and not self.mark.exists():
            self.mark.touch()
            os.kill(os.getpid(), signal.SIGKILL)


def _in_npy(array, path):
    np.save(path.with_suffix(".npy"), array)
    return dm.load(path.with_suffix(".npy"))


def _in_zarr(array, path):
    return dm.asarray(zarr.create_array(path, data=array, chunks=tuple(n // 3 + 1 for n in array.shape)))


INPUTS = {
    "client": lambda array, _: dm.asarray(array),
    "function": lambda array, _: dm.from_function(array.__getitem__, array.shape, array.dtype),
    "persisted": lambda array, _: (dm.asarray(array) + 0).persist(spread=True),
    "dask.array": lambda array, _: dm.asarray(da.from_array(array, chunks=100) + 0),
    ".npy": _in_npy,
    "Zarr": _in_zarr,
}


@dataclass
class Trial:
    description: str
    is_right: bool
    was_killed: bool
    warnings: int
    fault_free_seconds: float
    seconds: float


def trial(client, seed, directory):
    """The data are small whole numbers, so that the right answer is exact."""
    rng = np.random.default_rng(seed)
    name, (shapes, program) = list(PROGRAMS.items())[seed % len(PROGRAMS)]
    arrays = [rng.integers(-3, 4, shape).astype(float) for shape in shapes]
    kinds, into = rng.choice(list(INPUTS), len(arrays)), rng.choice(["client", "workers", "Zarr"])
    client.wait_for_workers(WORKERS, timeout=60)
    inputs = [INPUTS[kind](each, directory / str(n)) for n, (kind, each) in enumerate(zip(kinds, arrays, strict=True))]
    tensor = program(dm, *inputs)
    output, options = directory / "result.zarr", {"spread": True}

    def planned():
        return dm.plan(tensor, into=output if into == "Zarr" else into, **options)

    def run():
        start = time.perf_counter()
        if into == "Zarr":
            tensor.to_zarr(output, overwrite=True, **options)
            return zarr.open(output)[...], time.perf_counter() - start
        result = tensor.persist(**options) if into == "workers" else tensor
        return result.compute(**options), time.perf_counter() - start

    if rng.random() < 0.5:
        options["memory"] = int(0.7 * planned().peak_bytes)
    try:
        tasks = planned()._compiled.graph.tasks
    except dm.DoesNotFit:
        del options["memory"]
        tasks = planned()._compiled.graph.tasks
    victim = int(rng.choice([number for number, task in enumerate(tasks) if not task.is_given]))
    _, fault_free = run()
    client.register_plugin(Assassin(victim, directory / "killed"))
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        result, seconds = run()
    client.unregister_worker_plugin(Assassin.name)
    budget = ", tight budget" * ("memory" in options)
    blow = f"{tasks[victim].name} task {victim} of {len(tasks)}"
    description = f"{name} of {', '.join(kinds)} into {into}{budget}; {blow}"
    is_right, count = np.array_equal(result, program(np, *arrays)), sum("left the cluster" in str(w) for w in caught)
    return Trial(description, is_right, (directory / "killed").exists(), count, fault_free, seconds)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("seeds", nargs="*", type=int, default=range(50))
    trials = []
    with dask.config.set(PATIENT), dm.local_cluster(2, 2, silence_logs=50) as client:
        for seed in parser.parse_args().seeds:
            with tempfile.TemporaryDirectory() as directory:
                trials.append(trial(client, seed, Path(directory)))
            print(seed, trials[-1], flush=True)
    delays = [each.seconds - each.fault_free_seconds for each in trials]
    print(
        f"\n{sum(each.was_killed for each in trials)} kills in {len(trials)} runs; "
        f"{sum(each.is_right for each in trials)} right answers, {sum(each.warnings for each in trials)} warnings. "
        f"Later than without the fault by {statistics.median(delays):.1f} s in the median, {max(delays):.1f} s at most."
    )


if __name__ == "__main__":
    main()
