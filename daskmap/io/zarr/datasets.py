"""Keeps a dataset readable when one of its arrays is added or replaced.

A replaced array passes on its dimension names, and the attributes that do not describe its old values. In a Zarr 2
group the array is Zarr 2, which has no shards. A write is refused before any work if another member has another extent
along one of its dimensions. So is one without dimension names where the others have them, but a Zarr 3 group that is
not consolidated only gives a warning. A checkpoint is refused in a Zarr 2 group, or in a consolidated one.
"""

import contextlib
import json
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from daskmap.errors import warn_user
from daskmap.io.packing import PACKING_ATTRIBUTES, SCALING_ATTRIBUTES, ZARR_2_DIMENSIONS
from daskmap.io.zarr.nodes import Metadata, Node, StoredArray
from daskmap.io.zarr.options import ArrayOptions
from daskmap.program.box import Shape

_STALE_ATTRIBUTES = (*PACKING_ATTRIBUTES, "dtype", "actual_range", "daskmap")
"""These describe the old values. `dtype` is xarray's mark on booleans, and `daskmap` that of a checkpoint."""
_PACKED_RANGES = ("valid_range", "valid_min", "valid_max")
"""These are in the units of the stored values."""


class Group(NamedTuple):
    """A group above an array."""

    node: Node
    zarr_format: int
    path: str
    """The array's path within it."""


def groups_above(node: Node) -> list[Group]:
    """Return the groups that the node is in, innermost first."""
    groups = []
    path = node.name
    # Credentials may reach no further than the array's own prefix.
    with contextlib.suppress(PermissionError):
        while (parent := node.parent()) and (zarr_format := parent.group_format()):
            groups.append(Group(parent, zarr_format, path))
            path = f"{parent.name}/{path}"
            node = parent
    return groups


@dataclass(frozen=True, slots=True)
class ArrayDescription:
    """The metadata of an array that is to be written, as far as the plan does not decide it."""

    wanted: ArrayOptions
    zarr_format: int
    attributes: Mapping[str, Any]
    dimension_names: tuple[str | None, ...] | None = None

    def zarr_options(self) -> dict[str, Any]:
        """Return the arguments for `zarr.create_array`."""
        options: dict[str, Any] = {"zarr_format": self.zarr_format, "attributes": dict(self.attributes)}
        if self.wanted.chunks is not None:
            options |= {"chunks": self.wanted.chunks, "shards": self.wanted.shards}
        if self.zarr_format == 3:
            return options | {"dimension_names": self.dimension_names}
        if self.dimension_names is not None:
            options["attributes"][ZARR_2_DIMENSIONS] = self.dimension_names
        # xarray would read each element that equals the fill value as missing.
        return options | {"fill_value": None}


def describe_array(node: Node, groups: list[Group], shape: Shape, wanted: ArrayOptions) -> ArrayDescription:
    """Return the metadata for a new array here. It takes the format of its group, and what still holds of the old."""
    zarr_format = groups[0].zarr_format if groups else 3
    if zarr_format == 2 and wanted.shards:
        raise ValueError(f"{groups[0].node} is a Zarr 2 group, and Zarr 2 has no shards")
    old = node.array()
    names = wanted.dimension_names
    if names is None and old and old.dimension_names is not None:
        if len(old.shape) == len(shape):
            names = old.dimension_names
        elif groups:
            raise ValueError(
                f"{node} has the dimensions {old.dimension_names} in its group, and the new shape is {shape}. "
                "Pass dimension_names."
            )
    if names is None and groups and not old and _is_dataset(groups[0].node):
        if shape:
            _object_to_missing_names(node, groups)
        else:
            names = ()
    is_as_before = old and (old.shape, old.dimension_names) == (shape, names)
    if groups and names and not is_as_before:
        _check_extents(node, groups[0].node, dict(zip(names, shape, strict=True)))
    return ArrayDescription(wanted, zarr_format, _lasting_attributes(old) if old else {}, names)


def _is_dataset(group: Node) -> bool:
    """Return whether xarray can open the group: some of its arrays have axes, and all of those have names for them."""
    arrays = (child.array() for child in group.children())
    with_axes = (array for array in arrays if array and array.shape)
    first = next(with_axes, None)
    return bool(first and first.dimension_names) and all(array.dimension_names for array in with_axes)


def _object_to_missing_names(node: Node, groups: list[Group]) -> None:
    message = f"{node} has no dimension names, without which xarray cannot open {groups[0].node}. Pass dimension_names."
    if any(group.zarr_format == 2 or is_consolidated(group) for group in groups):
        raise ValueError(message)
    warn_user(message)  # Release 0.2.0 wrote into such a group.


def _lasting_attributes(old: StoredArray) -> Metadata:
    was_scaled = any(name in old.attributes for name in SCALING_ATTRIBUTES)
    stale = _STALE_ATTRIBUTES + _PACKED_RANGES if was_scaled else _STALE_ATTRIBUTES
    return {name: value for name, value in old.attributes.items() if name not in stale}


def _check_extents(node: Node, group: Node, extents: Mapping[str | None, int]) -> None:
    """Raise if another array of the group has another extent along one of these dimensions."""
    for other in group.children():
        array = other.array() if other.name != node.name else None
        if not array or not array.dimension_names:
            continue
        for name, extent in zip(array.dimension_names, array.shape, strict=True):
            if name is not None and extents.get(name, extent) != extent:
                raise ValueError(
                    f"dimension {name!r} has the extent {extent} in {other}, and would have {extents[name]} in {node}, "
                    "so the group would no longer open as a dataset. Pass other dimension_names, or write elsewhere."
                )


def is_consolidated(group: Group) -> bool:
    """Return whether the group keeps a copy of the metadata of its members."""
    _, _, members = _read_consolidated(group)
    return members is not None


def update_consolidated(group: Group, files: Mapping[str, bytes]) -> None:
    """Put an array's files of metadata, by their names, into the group's copy, if it keeps one."""
    key, document, members = _read_consolidated(group)
    if members is None:
        return
    for name, contents in files.items():
        entry = group.path if name == "zarr.json" else f"{group.path}/{name}"
        members[entry] = json.loads(contents)
    group.node.write(key, json.dumps(document, indent=2).encode())


def _read_consolidated(group: Group) -> tuple[str, Metadata, Metadata | None]:
    """Return the name of the file for consolidated metadata, its contents, and its entries if there are any."""
    key = "zarr.json" if group.zarr_format == 3 else ".zmetadata"
    document = group.node.metadata(key)
    match document.get("consolidated_metadata", document):
        case {"metadata": dict(members)}:
            return key, document, members
    return key, document, None
