"""A Zarr store in the making, and the rules for what it may replace."""

import json
from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping
from typing import Any, Self

from daskmap.io.zarr.checkpoints import CHECKPOINT, is_checkpoint
from daskmap.io.zarr.targets import Target
from daskmap.program.access import Axes
from daskmap.program.expr import is_bfloat16
from daskmap.program.op import DType
from daskmap.program.program import Variable

Metadata = Mapping[str, Any]
"""The contents of a zarr.json. It is empty where there is none."""


class Draft(ABC):
    """A store that takes its place when the `with` block ends without an error, and opens as nothing until then."""

    def __init__(self, location: str, overwrite: bool, is_checkpoint: bool) -> None:
        self.location = location
        """The absolute path, or the URL without its credentials."""
        self._overwrite = overwrite
        self._is_checkpoint = is_checkpoint
        self._attributes = CHECKPOINT if is_checkpoint else {}
        self._targets: dict[str, Target] = {}
        """The arrays, by their names in the group. A store that is one array has the name ""."""

    def add_target(self, variable: Variable, axes: Axes, member: str = "") -> Target:
        """Add the array itself, or a `member` of a group, and return it for the workers to write."""
        check_storable(variable.dtype)
        self._targets[member] = self._create_target(variable, axes, member)
        return self._targets[member]

    @abstractmethod
    def _create_target(self, variable: Variable, axes: Axes, member: str) -> Target: ...

    @abstractmethod
    def final_targets(self) -> list[Target]:
        """Return the arrays as they can be read once the store is in its place."""

    @abstractmethod
    def __enter__(self) -> Self: ...

    @abstractmethod
    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None: ...

    def _metadata_files(self) -> dict[str, bytes]:
        """Return the zarr.json of each member by its name, and that of the store itself under ""."""
        group = {"zarr_format": 3, "node_type": "group", "attributes": self._attributes}
        members = {name: target.metadata for name, target in self._targets.items()}
        return {"": json.dumps(group).encode()} | members

    def _check_may_replace(self, root: Metadata, is_zarr_2: bool, members: Iterable[tuple[object, Metadata]]) -> None:
        """Raise unless what is at the location may be deleted. `members` gives each entry's place and metadata."""
        if self._is_checkpoint:
            _require_checkpoint(self.location, root)
            if root.get("node_type") == "group":
                for place, metadata in members:
                    _require_checkpoint(place, metadata)
        elif root.get("node_type") != "array" and not is_zarr_2:
            raise FileExistsError(f"{self.location} exists and is not a Zarr array, so it will not be replaced")
        elif not self._overwrite:
            raise FileExistsError(f"{self.location} exists. Pass overwrite=True to replace it.")


def _require_checkpoint(place: object, metadata: Metadata) -> None:
    if not is_checkpoint(metadata.get("attributes", {}), place):
        raise FileExistsError(f"{place} exists and is not a checkpoint, so a checkpoint will not replace it")


def check_storable(dtype: DType) -> None:
    """Raise for a dtype that other readers of the store would not know."""
    if is_bfloat16(dtype):
        raise TypeError('Zarr has no bfloat16. Convert the tensor with astype("float32") before you write it.')


def check_group_above(place: object, metadata: Metadata, is_zarr_2: bool) -> None:
    """Raise if a new array within this group would damage it, or be hidden from it."""
    if is_zarr_2:
        raise ValueError(f"{place} is a Zarr 2 group, which would not see the Zarr 3 array that daskmap writes")
    if metadata.get("consolidated_metadata"):
        raise ValueError(f"{place} is a Zarr group with consolidated metadata, which a new array would make stale")


def is_member_name(name: str) -> bool:
    """Return whether an entry of a store could be a member of a group: it is neither metadata nor hidden."""
    return name != "zarr.json" and not name.startswith(".")


def parse_metadata(contents: bytes) -> Metadata:
    """Return what a zarr.json holds, or nothing if it is not a JSON object."""
    try:
        return dict(json.loads(contents))
    except (ValueError, TypeError):
        return {}
