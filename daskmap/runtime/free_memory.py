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
"""So many bytes are taken to be free, without asking the system."""

_CGROUP_FILES = {
    "": ("sys/fs/cgroup", "memory.max", "anon"),
    "memory": ("sys/fs/cgroup/memory", "memory.limit_in_bytes", "total_rss"),
}
"""For cgroups of version 2 and of version 1: the folder, the limit, and the line of `memory.stat` that is no cache."""


class Memory(NamedTuple):
    """The bytes that are free, and the bytes in all."""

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
    """Return the host's memory, or less where a container or a batch job limits this process."""
    import psutil

    machine = psutil.virtual_memory()
    limits = [Memory(machine.available, machine.total), *_cgroup_limits()]
    return Memory(min(each.free for each in limits), min(each.total for each in limits))


def _cgroup_limits() -> Iterator[Memory]:
    """Yield the limits of this process's cgroup and of those above it. Dask sees a container's, but not SLURM's."""
    membership = ROOT / "proc/self/cgroup"
    if not membership.exists():
        return
    for line in membership.read_text().splitlines():
        _, controller, group = line.split(":", 2)
        if controller not in _CGROUP_FILES:
            continue
        mount, limit_file, counter = _CGROUP_FILES[controller]
        innermost = Path(group.lstrip("/"))
        for level in (innermost, *innermost.parents):
            folder = ROOT / mount / level
            with contextlib.suppress(OSError, ValueError):  # No such group, or its limit is "max".
                limit = int((folder / limit_file).read_text())
                statistics = (folder / "memory.stat").read_text().splitlines()
                used = int(dict(map(str.split, statistics)).get(counter, 0))
                yield Memory(max(limit - used, 0), limit)


def gpu_memory() -> Memory:
    """Return the current GPU's memory. What CuPy's pool has cached counts as free.

    Another allocator does not say how much of its pool is free, so with one of those all the memory counts as free.
    """
    cuda = namespace(gpu=True).cuda
    free, total = cuda.Device().mem_info
    pool = getattr(cuda.get_allocator(), "__self__", None)
    if pool and hasattr(pool, "free_bytes"):
        return Memory(free + pool.free_bytes(), total)
    return Memory(total, total)
