"""When one step can use the tiles that an earlier step gathered."""

import numpy as np

from daskmap.mapping.space.grids import Bools, Grids
from daskmap.program.access import Axes
from daskmap.program.items import Ints


def covers(reuse_source: Grids, lender_axes: Axes, user: Grids, user_axes: Axes, exactly: bool) -> Bools:
    """A table over (lender, user) Mappings: whether each device's box of the tensor holds the one it then needs."""
    # Packed groups of another size sit on other devices.
    seats = np.equal if user.packed else np.greater_equal
    table = seats(reuse_source.group_size[:, None], user.group_size) & (reuse_source.groups[:, None] >= user.groups)
    table &= reuse_source.packed == user.packed

    def alike(old_factors: Ints, new_factors: Ints, old: int, new: int) -> Bools:
        same_strides = reuse_source.strides(old_factors)[old][:, None] == user.strides(new_factors)[new]
        return (old_factors[old][:, None] == new_factors[new]) & (same_strides | (new_factors[new] == 1))

    for old, new in zip(lender_axes, user_axes, strict=True):
        if old is None or new is None:
            continue
        nodes, devices = (
            alike(reuse_source.nodes, user.nodes, old, new),
            alike(reuse_source.devices, user.devices, old, new),
        )
        if exactly:
            table &= nodes & devices
        else:
            table &= (reuse_source.parts[old] == 1)[:, None] | (
                nodes & (devices | (reuse_source.devices[old] == 1)[:, None])
            )
        table &= np.equal(reuse_source.rounds[old], 1)[:, None]
    return table
