"""A stand-in for Dask-CUDA: ordinary worker processes, each with its preload, its GPU and its RMM pool."""

import os
import pickle
import sys
from collections.abc import MutableMapping

import zict
from dask.utils import parse_bytes
from distributed import LocalCluster, WorkerPlugin


def _device_bytes(size):
    """As in Dask-CUDA, a fraction is one of the host's first GPU, whichever the worker has."""
    from cupy._gpus import SIZES

    size = parse_bytes(size) if isinstance(size, str) else size
    return size and int(size * SIZES[0] if size <= 1 else size) // 256 * 256


class DeviceHostFile(MutableMapping):
    """A worker's results. As in Dask-CUDA, the GPU arrays past the limit go to the host, least lately used first."""

    def __init__(self, device_memory_limit):
        self.device, self.device_keys = {}, set()
        self.others, self._on_host = {}, {}
        spilled = zict.Func(pickle.dumps, pickle.loads, {})
        limit = _device_bytes(device_memory_limit) or sys.maxsize
        self.device_buffer = zict.Buffer(self.device, spilled, limit, weight=lambda key, array: array.nbytes)

    def _holder(self, key):
        return self.device_buffer if key in self.device_keys else self._on_host

    def __setitem__(self, key, value):
        if key in self:
            del self[key]
        if type(value).__module__ == "host_cupy":
            self.device_keys.add(key)
        self._holder(key)[key] = value

    def __getitem__(self, key):
        return self._holder(key)[key]

    def __delitem__(self, key):
        del self._holder(key)[key]
        self.device_keys.discard(key)

    def __contains__(self, key):
        return key in self.device_keys or key in self._on_host

    def __iter__(self):
        return iter([*self.device_keys, *self._on_host])

    def __len__(self):
        return len(self.device_keys) + len(self._on_host)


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
