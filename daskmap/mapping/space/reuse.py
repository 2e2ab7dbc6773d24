"""Decides when a step can use the tiles that an earlier step gathered, instead of gathering them again."""

import numpy as np

from daskmap.mapping.space.grids import Bools, Grids
from daskmap.program.access import Axes
from daskmap.program.items import Ints


def can_reuse(earlier: Grids, earlier_axes: Axes, later: Grids, later_axes: Axes, exactly: bool) -> Bools:
    """Return whether each device's earlier box of a tensor contains its later one, or equals it if `exactly`.

    The table has a row for each mapping of the earlier step, and a column for each of the later.
    """
    # Packed groups of another size sit on other devices.
    covers_group = np.equal if later.packed else np.greater_equal
    table = covers_group(earlier.group_size[:, None], later.group_size)
    table &= earlier.groups[:, None] >= later.groups
    table &= earlier.packed == later.packed

    def is_cut_alike(old_factors: Ints, new_factors: Ints, old: int, new: int) -> Bools:
        same_factor = old_factors[old][:, None] == new_factors[new]
        same_stride = earlier.strides(old_factors)[old][:, None] == later.strides(new_factors)[new]
        return same_factor & (same_stride | (new_factors[new] == 1))

    for old, new in zip(earlier_axes, later_axes, strict=True):
        if old is None or new is None:
            continue
        same_nodes = is_cut_alike(earlier.nodes, later.nodes, old, new)
        same_devices = is_cut_alike(earlier.devices, later.devices, old, new)
        if exactly:
            table &= same_nodes & same_devices
        else:
            was_whole = (earlier.parts[old] == 1)[:, None]
            was_whole_in_node = (earlier.devices[old] == 1)[:, None]
            table &= was_whole | (same_nodes & (same_devices | was_whole_in_node))
        table &= (earlier.rounds[old] == 1)[:, None]
    return table
