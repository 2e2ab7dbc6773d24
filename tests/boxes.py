"""Functions that make the boxes of a `dm.from_function`."""

import sys
import time

import cloudpickle
import numpy as np

cloudpickle.register_pickle_by_value(sys.modules[__name__])  # Workers that `dask worker` starts cannot import this.


def ones(slices):
    return np.ones([each.stop - each.start for each in slices])


def logged(directory, seconds=0):
    """Ones, whose making leaves a file for each box."""

    def make(slices):
        (directory / f"{slices[0].start}-{time.time_ns()}").touch()
        time.sleep(seconds)
        return ones(slices)

    return make


def count(directory):
    """Of the files that have been left there."""
    return len(list(directory.iterdir()))
