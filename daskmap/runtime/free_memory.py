"""How much memory this process may have, and how much of that is free, on the host and on its GPU."""

import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from daskmap.errors import DoesNotFit
from daskmap.formatting import format_bytes
from daskmap.kernels.arrays import namespace

ROOT = Path("/")
ALWAYS_FREE = 1 << 26
"""Bytes that are not worth asking for."""

_CGROUP_FILES = {
    "": ("sys/fs/cgroup", "memory.max", "anon"),
    "memory": ("sys/fs/cgroup/memory", "memory.limit_in_bytes", "total_rss"),
}
"""For cgroups of version 2 and of version 1: the folder, the limit, and the line of `memory.stat` that is no cache."""


class Memory(NamedTuple):
    free: int
    total: int


def check_client_memory(needed: int, remedy: str) -> None:
    """Refuse a result of so many bytes if this process's memory cannot take it."""
    if needed <= ALWAYS_FREE:
        return
    free = host_memory().free
    if needed > free:
        raise DoesNotFit(
            f"the result takes {format_bytes(needed)}, and the client has {format_bytes(free)} free. {remedy}"
        )


def host_memory() -> Memory:
    """A container or a batch job may be held to less than its host has."""
    import psutil

    machine = psutil.virtual_memory()
    limits = [Memory(machine.available, machine.total), *_cgroup_limits()]
    return Memory(min(each.free for each in limits), min(each.total for each in limits))


def _cgroup_limits() -> Iterator[Memory]:
    """Of this process's group and of those above it. Dask's own figure sees only a container's, and not SLURM's."""
    membership = ROOT / "proc/self/cgroup"
    for line in membership.read_text().splitlines() if membership.exists() else ():
        _, controller, group = line.split(":", 2)
        if controller in _CGROUP_FILES:
            mount, limit_file, counter = _CGROUP_FILES[controller]
            own = Path(group.lstrip("/"))
            for folder in (ROOT / mount / each for each in (own, *own.parents)):
                with contextlib.suppress(OSError, ValueError):  # No such group, or its limit is "max".
                    limit = int((folder / limit_file).read_text())
                    counters = dict(map(str.split, (folder / "memory.stat").read_text().splitlines()))
                    yield Memory(max(limit - int(counters.get(counter, 0)), 0), limit)


def gpu_memory() -> Memory:
    """Of the current GPU. What CuPy's pool has cached is free, and how much of another pool is cannot be told."""
    cuda = namespace(gpu=True).cuda
    free, total = cuda.Device().mem_info
    pool = getattr(cuda.get_allocator(), "__self__", None)
    return Memory(free + pool.free_bytes() if pool and hasattr(pool, "free_bytes") else total, total)
