"""A stand-in for RMM, whose pool must fit the GPU."""

from types import SimpleNamespace


class _Plain:
    pass


class _Pool:
    def __init__(self, initial, maximum):
        self.initial, self.maximum = initial, maximum

    def pool_size(self):
        return self.initial


_resources = [_Plain()]
mr = SimpleNamespace(CudaMemoryResource=_Plain, get_current_device_resource=lambda: _resources[-1])


def reinitialize(pool_allocator, initial_pool_size, maximum_pool_size=None):
    from cupy import _gpus

    assert pool_allocator and initial_pool_size % 256 == 0 == (maximum_pool_size or 0) % 256
    if initial_pool_size > min(_gpus.free_bytes(), maximum_pool_size or initial_pool_size):
        raise MemoryError("std::bad_alloc: out_of_memory, or the initial pool size exceeds the maximum")
    _gpus.pools.append(initial_pool_size)
    _resources.append(_Pool(initial_pool_size, maximum_pool_size))
