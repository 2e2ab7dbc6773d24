"""Seeded runs of varied programs, in each of which workers are killed or frozen. The tests run the first few."""

import argparse
import contextlib
import functools
import os
import signal
import statistics
import tempfile
import threading
import time
import warnings
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

import dask
import dask.array as da
import numpy as np
import zarr
from distributed import WorkerPlugin

import daskmap as dm
from daskmap.lowering.graph import Compute, Load, Store, Upload
from daskmap.lowering.instructions import Run, Send, Start
from daskmap.runtime.cluster.workers.environment import WorkerEnvironment
from daskmap.runtime.mailbox import Mailbox

WORKERS = 4
PATIENT = {"distributed.deploy.lost-worker-timeout": "1 hour"}
"""Otherwise LocalCluster closes a nanny whose worker happens to be dead again 15 s after it first died."""
WATCHFUL = {"distributed.scheduler.worker-ttl": "5 s"}
"""Otherwise Dask takes five minutes to give a frozen worker up."""
FAULTS = ("kernel", "upload", "transfer", "write", "two at once", "loop")
FROZEN_EVERY = 13
"""One seed in so many freezes its worker instead. Dask takes long to notice."""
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


def power_steps(xp, a, v):
    def step(_, v):
        return (a @ v + v) % 7

    if xp is dm:
        return dm.fori_loop(0, 20, step, v)
    return functools.reduce(lambda v, i: step(i, v), range(20), v)


LOOP = ([(400, 400), (400, 3)], power_steps)


class Assassin(WorkerPlugin):
    """Sends a worker a signal as it begins one of these tasks, or as that task's upload or piece arrives there.

    It leaves a mark with the process's id in the directory, so that each task is deadly only once.
    """

    name = "assassin"

    def __init__(self, tasks, directory, on_arrival=False, blow=signal.SIGKILL, occasion=1, delay=0):
        """It strikes at the `occasion`-th time that a loop comes to the task, and `delay` seconds into it."""
        self.tasks = tasks
        self.directory = Path(directory)
        self.hook = (Mailbox, "deliver") if on_arrival else (WorkerEnvironment, "begin_task")
        self.blow = blow
        self.occasion = occasion
        self.delay = delay

    def setup(self, worker):
        self.original = getattr(*self.hook)
        seen = Counter()

        def watched(subject, number, *arguments):
            seen[number] += 1
            mark = self.directory / f"struck-{number}"
            if number in self.tasks and seen[number] >= self.occasion and not mark.exists():
                mark.write_text(str(os.getpid()))
                strike = threading.Timer(self.delay, os.kill, (os.getpid(), self.blow))
                strike.start()
                if not self.delay:
                    strike.join()
            return self.original(subject, number, *arguments)

        setattr(*self.hook, watched)

    def teardown(self, worker):
        setattr(*self.hook, self.original)

    def victims(self):
        return [int(mark.read_text()) for mark in self.directory.glob("struck-*")]


def _choose_assassin(fault, plan, rng, directory, blow):
    """Return an Assassin for one of the plan's tasks that suits the fault, or for any kernel if none does."""
    lists = plan._compiled.instruction_lists.values()
    instructions = [each for listed in lists for each in listed.instructions]
    tasks = {each.number: each.task for each in instructions if isinstance(each, Run | Start)}
    sends = [each.transfer.number for each in instructions if isinstance(each, Send)]

    def any_of(*kinds):
        return [number for number, task in tasks.items() if isinstance(task.work, kinds)]

    def assassin(numbers, **how):
        return Assassin({int(rng.choice(numbers))}, directory, blow=blow, **how)

    if fault == "upload":
        return assassin(any_of(Upload), on_arrival=True)
    if fault == "transfer" and sends:
        return assassin(sends, on_arrival=rng.random() < 0.5)
    if fault == "write":
        return assassin(any_of(Store), delay=rng.choice([0, 0.001, 0.003]))
    if fault == "loop":
        products = [number for number in any_of(Compute) if len(tasks[number].work.box) == 3]
        return assassin(products, occasion=rng.integers(2, 20))
    if fault == "two at once":
        first_kernels = {tasks[number].device: number for number in reversed(any_of(Compute))}
        chosen = rng.choice(list(first_kernels.values()), 2, replace=False)
        return Assassin(set(map(int, chosen)), directory, blow=blow)
    return assassin(any_of(Compute, Load))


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
    fault: str
    description: str
    is_right: bool
    victims: int
    warnings: int
    fault_free_seconds: float
    seconds: float


def trial(client, seed, directory):
    """The data are small whole numbers, so that the right answer is exact."""
    rng = np.random.default_rng(seed)
    fault = FAULTS[seed % len(FAULTS)]
    freezes = seed % FROZEN_EVERY == FROZEN_EVERY - 1
    name, (shapes, program) = ("loop", LOOP) if fault == "loop" else list(PROGRAMS.items())[seed % len(PROGRAMS)]
    arrays = [rng.integers(-3, 4, shape).astype(float) for shape in shapes]
    kinds = ["client"] * len(arrays) if fault == "upload" else rng.choice(list(INPUTS), len(arrays))
    into = "Zarr" if fault == "write" else rng.choice(["client", "workers", "Zarr"])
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
        plan = planned()
    except dm.DoesNotFit:
        del options["memory"]
        plan = planned()
    assassin = _choose_assassin(fault, plan, rng, directory, signal.SIGSTOP if freezes else signal.SIGKILL)
    _, fault_free = run()
    client.register_plugin(assassin)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        result, seconds = run()
    time.sleep(0.01)  # A delayed blow may come after the run.
    for process in assassin.victims():
        with contextlib.suppress(ProcessLookupError):
            os.kill(process, signal.SIGKILL)
    _dismiss(client)
    budget = ", tight budget" * ("memory" in options)
    return Trial(
        fault="frozen" if freezes else fault,
        description=f"{name} of {', '.join(kinds)} into {into}{budget}; {fault}, tasks {assassin.tasks}",
        is_right=np.array_equal(result, program(np, *arrays)),
        victims=len(assassin.victims()),
        warnings=sum("left the cluster" in str(warning) for warning in caught),
        fault_free_seconds=fault_free,
        seconds=seconds,
    )


def _dismiss(client):
    """Remove the Assassin, once every worker is one that can answer."""
    while True:
        client.wait_for_workers(WORKERS, timeout=120)
        if len(client.run(os.getpid, on_error="ignore")) == WORKERS:
            client.unregister_worker_plugin(Assassin.name)
            return


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("seeds", nargs="*", type=int, default=range(300))
    trials = []
    with dask.config.set(PATIENT | WATCHFUL), dm.local_cluster(2, 2, silence_logs=50) as client:
        for seed in parser.parse_args().seeds:
            with tempfile.TemporaryDirectory() as directory:
                trials.append(trial(client, seed, Path(directory)))
            print(seed, trials[-1], flush=True)
    print("\n| fault | runs | struck | right | median delay | longest |\n|---|---|---|---|---|---|")
    for fault in (*FAULTS, "frozen"):
        if group := [each for each in trials if each.fault == fault]:
            delays = [each.seconds - each.fault_free_seconds for each in group]
            struck = sum(each.victims > 0 for each in group)
            right = sum(each.is_right for each in group)
            median = statistics.median(delays)
            print(f"| {fault} | {len(group)} | {struck} | {right} | {median:.1f} s | {max(delays):.1f} s |")


if __name__ == "__main__":
    main()
