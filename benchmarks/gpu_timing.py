"""Timing calls that launch work on a GPU."""

import time

import cupy

MIN_SECONDS = 0.005


def seconds(function, least=MIN_SECONDS, repeats=3):
    """Of one call among many in a row, on the host's clock, so that the slower of the host and the GPU counts."""

    def timed(count):
        cupy.cuda.Device().synchronize()
        start = time.perf_counter()
        for _ in range(count):
            function()
        cupy.cuda.Device().synchronize()
        return (time.perf_counter() - start) / count

    function()
    count = int(least / timed(1)) + 1
    return min(timed(count) for _ in range(repeats))
