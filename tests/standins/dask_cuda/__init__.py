"""A stand-in for Dask-CUDA: ordinary worker processes, each with its preload, its GPU and its RMM pool."""

import os
from types import SimpleNamespace

from dask.utils import parse_bytes
from distributed import LocalCluster, WorkerPlugin


def _device_bytes(size):
    """As in Dask-CUDA, a fraction is one of the host's first GPU, whichever the worker has."""
    from cupy._gpus import SIZES

    size = parse_bytes(size) if isinstance(size, str) else size
    return size and int(size * SIZES[0] if size <= 1 else size) // 256 * 256


class DeviceHostFile(dict):
    """It tells which of a worker's results are on the GPU, and spills none."""

    def __init__(self, device_memory_limit):
        self.others, self.device_buffer = {}, SimpleNamespace(n=_device_bytes(device_memory_limit))

    @property
    def device(self):
        return {key: value for key, value in list(self.items()) if type(value).__module__ == "host_cupy"}

    @property
    def device_keys(self):
        return set(self.device)


class RMMSetup(WorkerPlugin):
    def __init__(self, initial_pool_size, maximum_pool_size):
        self.initial_pool_size, self.maximum_pool_size = initial_pool_size, maximum_pool_size

    def setup(self, worker):
        import rmm

        if self.initial_pool_size:
            self.maximum_pool_size = _device_bytes(self.maximum_pool_size)
            rmm.reinitialize(True, _device_bytes(self.initial_pool_size), self.maximum_pool_size)


class LocalCUDACluster(LocalCluster):
    def __init__(
        self, n_workers, CUDA_VISIBLE_DEVICES=None, device_memory_limit=0.8, rmm_pool_size=None,
        rmm_maximum_pool_size=None, **options,
    ):  # fmt: skip
        from cupy._gpus import SIZES

        named = CUDA_VISIBLE_DEVICES or os.environ.get("CUDA_VISIBLE_DEVICES")
        self._gpus = named.split(",") if named else [str(number) for number in range(len(SIZES))]
        options = {name: value for name, value in options.items() if not name.startswith("rmm_")}
        options |= {"preload": [*options.get("preload", []), "dask_cuda.initialize"]}
        options |= {"data": (DeviceHostFile, {"device_memory_limit": device_memory_limit})}
        plugins = [RMMSetup(rmm_pool_size, rmm_maximum_pool_size)]
        super().__init__(n_workers=0, threads_per_worker=1, plugins=plugins, **options)
        self.scale(n_workers)

    def new_worker_spec(self):
        ((name, spec),) = super().new_worker_spec().items()
        # With a stream for each thread, a tile that is sent before its work has ended holds NaN, as it might over UCX.
        per_thread = os.environ.get("CUPY_CUDA_PER_THREAD_DEFAULT_STREAM", "1")
        env = {"CUDA_VISIBLE_DEVICES": self._gpus[name], "CUPY_CUDA_PER_THREAD_DEFAULT_STREAM": per_thread}
        return {name: spec | {"options": spec["options"] | {"env": env}}}
