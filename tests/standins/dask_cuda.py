"""A stand-in for Dask-CUDA: ordinary worker processes that have this module loaded."""

from functools import partial

from distributed import LocalCluster

LocalCUDACluster = partial(LocalCluster, threads_per_worker=1, preload=[__name__])
