"""Timing calls that launch work on a GPU."""

import time

import cupy
from cupyx.profiler import benchmark

LEAST_SECONDS = 0.005


def seconds(function):
    """Of one call among many in a row, on the host's clock, so that the slower of the host and the GPU counts."""

    def timed(count):
        cupy.cuda.Device().synchronize()
        start = time.perf_counter()
        for _ in range(count):
            function()
        cupy.cuda.Device().synchronize()
        return (time.perf_counter() - start) / count

    function()
    count = int(LEAST_SECONDS / timed(1)) + 1
    return min(timed(count) for _ in range(3))


def kernel_seconds(function, arguments=(), *, repeats, warmups):
    """The shortest of the repeats, on the GPU's own clock."""
    return benchmark(function, arguments, n_repeat=repeats, n_warmup=warmups).gpu_times.min()
