"""The host's GPUs. STAND_IN_GPUS lists their sizes in MiB, and STAND_IN_TAKEN the MiB that others use on each."""

import os

SIZES = [int(each) << 20 for each in os.environ.get("STAND_IN_GPUS", "2048,2048").split(",")]
pools = []
"""The sizes of those that this process has made."""


def visible():
    """A MIG slice is named MIG-n, and CUDA shows a process only one."""
    names = (os.environ.get("CUDA_VISIBLE_DEVICES") or ",".join(map(str, range(len(SIZES))))).split(",")
    return [int(name.removeprefix("MIG-")) for name in (names[:1] if "MIG" in names[0] else names)]


def own_memory():
    return SIZES[visible()[0]]


def free_bytes():
    return own_memory() - sum(pools) - (int(os.environ.get("STAND_IN_TAKEN", 0)) << 20)
