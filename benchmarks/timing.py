"""Timing calls on this host."""

import importlib
import math
import multiprocessing
import time
import timeit
from concurrent.futures import ProcessPoolExecutor

import fresh_plans  # noqa: F401
import numpy as np


def seconds_of(function, *arguments):
    start = time.perf_counter()
    function(*arguments)
    return time.perf_counter() - start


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


def _load(modules):
    for name in modules:
        importlib.import_module(name)


def in_a_new_process(function, *arguments, loaded=()):
    """So that nothing is cached, and all imports count but those of the `loaded` modules."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), _load, (loaded,)) as pool:
        return pool.submit(function, *arguments).result()
