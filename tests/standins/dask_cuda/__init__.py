"""A stand-in for Dask-CUDA: ordinary worker processes, each with its preload and a GPU of its own."""

from distributed import LocalCluster


class LocalCUDACluster(LocalCluster):
    def __init__(self, n_workers, device_memory_limit=None, **options):
        options = {name: value for name, value in options.items() if not name.startswith("rmm_")}
        super().__init__(n_workers=0, threads_per_worker=1, preload=["dask_cuda.initialize"], **options)
        self.scale(n_workers)

    def new_worker_spec(self):
        ((name, spec),) = super().new_worker_spec().items()
        return {name: spec | {"options": spec["options"] | {"env": {"CUDA_VISIBLE_DEVICES": str(name)}}}}
