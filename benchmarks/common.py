"""What the benchmarks share: timing on a cluster, dask.array's side of each case, and printing."""

import gc
import math
import multiprocessing
import platform
import string
import time
import timeit
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import dask
import dask.array as da
import distributed
import numpy as np
import opt_einsum

import daskmap as dm
from daskmap.kernels.arrays import finish_work, moved


@dataclass(frozen=True)
class Case:
    name: str
    outputs: tuple[str, ...]
    """The subscripts of each result. Operands with the same letters are one array."""
    extents: dict[str, int]

    @property
    def terms(self):
        return list(dict.fromkeys(term for each in self.outputs for term in each.partition("->")[0].split(",")))

    def shape(self, term):
        return tuple(self.extents[index] for index in term)

    def results(self, einsum, operands):
        by_term = dict(zip(self.terms, operands, strict=True))
        return [einsum(each, *map(by_term.get, each.partition("->")[0].split(","))) for each in self.outputs]


def case(name, *outputs, size=None, **extents):
    indices = sorted(set("".join(outputs)) & set(string.ascii_letters))
    return Case(name, outputs, {index: extents.get(index, size) for index in indices})


def _by_matmul(subscripts, *operands):
    terms = subscripts.partition("->")[0].split(",")
    product = operands[0].T if terms[0][0] == terms[1][0] else operands[0]
    for operand in operands[1:]:
        product = da.matmul(product, operand)
    return product


def dask_methods(case):
    methods = {
        "opt_einsum": lambda *arguments: opt_einsum.contract(*arguments, backend="dask"),
        "da.einsum": lambda *arguments: da.einsum(*arguments, optimize=True),
    }
    return methods | ({"da.matmul": _by_matmul} if all(len(term) == 2 for term in case.terms) else {})


def resident_arrays(case, cuts=None):
    """Random operands, made on the workers. `cuts` gives chunks for each index; None leaves them to Dask.

    Their chunks are CuPy's if that is Dask's `array.backend`.
    """
    arrays = []
    for seed, term in enumerate(case.terms):
        chunks = "auto" if cuts is None else [math.ceil(case.extents[i] / cuts.get(i, 1)) for i in term]
        arrays.append(da.random.default_rng(seed).random(case.shape(term), chunks=chunks))
    arrays = dask.persist(*arrays)
    distributed.wait(arrays)
    return arrays


def on_gpus():
    return dask.config.get("array.backend") == "cupy"


def timed(client, persist, wait):
    """The results are gone from the cluster on return: Dask would not compute the same keys again."""
    gc.collect()
    before = set(client.who_has())
    start = time.perf_counter()
    results = persist()
    wait(results)
    if on_gpus():  # dask.array's tasks end while their kernels still run. Both sides pay for this call.
        client.run(finish_work, True)
    seconds = time.perf_counter() - start
    for future in distributed.futures_of(results):
        if future.status == "error":
            future.result()
    results = future = None
    gc.collect()
    while set(client.who_has()) - before:
        time.sleep(0.02)
    time.sleep(0.1)  # Workers free the memory a moment later.
    return seconds


def time_dask(client, case, method, arrays, timeout=None):
    return timed(
        client,
        lambda: dask.persist(*case.results(dask_methods(case)[method], arrays)),
        lambda r: distributed.wait(r, timeout),
    )


def time_daskmap(client, case, operands, **options):
    return timed(client, lambda: dm.persist(*case.results(dm.einsum, operands), **options), lambda r: dm.wait(*r))


def screen(client, case, cuts):
    """One time for each of dask.array's methods. Some blow up on some chunks; those count as never finishing."""
    times, arrays = {}, None
    for method in dask_methods(case):
        arrays = arrays or resident_arrays(case, cuts)
        try:
            times[method] = time_dask(client, case, method, arrays, timeout=max(5, 3 * min([20, *times.values()])))
        except (TimeoutError, MemoryError, distributed.KilledWorker):
            times[method], arrays = math.inf, None
            client.restart()
    return times


def check_against_dask(case, arrays, operands, **options):
    """Both sides compute the same thing: their results agree along a random direction."""
    theirs = case.results(dask_methods(case)["opt_einsum"], arrays)
    for ours, expected in zip(dm.persist(*case.results(dm.einsum, operands), **options), theirs, strict=True):
        probe = np.random.default_rng(0).random(ours.shape[-1])
        expected = moved((expected * moved(probe, on_gpus())).sum(-1).compute(), gpu=False)
        np.testing.assert_allclose((ours @ probe).compute(), expected, rtol=1e-10)


def spell(cuts):
    return " ".join(f"{index}/{parts}" for index, parts in cuts.items())


def geometric_mean(values):
    return float(np.exp(np.mean(np.log(list(values)))))


def host_name():
    info = Path("/proc/cpuinfo")
    lines = info.read_text().splitlines() if info.exists() else []
    return next((line.partition(": ")[2] for line in lines if line.startswith("model name")), platform.machine())


def print_host():
    print(f"{host_name()}, {dask.system.CPU_COUNT} cores; dask {dask.__version__}, NumPy {np.__version__}\n")


def print_row(*cells, heading=False):
    print(
        "| " + " | ".join(f"{cell:.2f}" if isinstance(cell, float) else str(cell) for cell in cells) + " |", flush=True
    )
    if heading:
        print("|" + "---|" * len(cells))


def best_seconds(*functions, rounds=7, least=0.02, pause=0.0):
    """The shortest time of one call of each. They take turns, each for at least that many seconds a round."""
    counts = []
    for function in functions:
        function()
        counts.append(math.ceil(least / timeit.timeit(function, number=1)))

    def timed(function, count):
        time.sleep(pause)
        return timeit.timeit(function, number=count) / count

    times = [list(map(timed, functions, counts)) for _ in range(rounds)]
    return np.min(times, axis=0).tolist()


def in_a_new_process(function, *arguments):
    """So that nothing is cached, and imports count."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()
