"""A Zarr store in the making, and the rules for what it may replace."""

import json
from abc import ABC, abstractmethod
from collections.abc import Iterable
from typing import Any, Self

from daskmap.io.symmetry import Form
from daskmap.io.zarr.checkpoints import CHECKPOINT, is_checkpoint, mark_with_form
from daskmap.io.zarr.datasets import (
    ArrayDescription,
    describe_array,
    groups_above,
    is_consolidated,
    update_consolidated,
)
from daskmap.io.zarr.nodes import Node
from daskmap.io.zarr.options import ArrayOptions
from daskmap.io.zarr.targets import NewTarget, Target
from daskmap.program.access import Axes
from daskmap.program.box import Shape
from daskmap.program.expr import is_bfloat16
from daskmap.program.op import DType
from daskmap.program.program import Variable


class Draft(ABC):
    """A store that takes its place when the `with` block ends without an error, and opens as nothing until then."""

    def __init__(self, node: Node, overwrite: bool, is_checkpoint: bool) -> None:
        self.location = str(node)
        """The absolute path, or the URL without its credentials."""
        self._node = node
        self._overwrite = overwrite
        self._is_checkpoint = is_checkpoint
        self._description = ArrayDescription(ArrayOptions(), zarr_format=3, attributes=CHECKPOINT)
        self._targets: dict[str, NewTarget] = {}
        """The arrays, by their names in the group. A store that is one array has the name ""."""

    def describe(self, shape: Shape, wanted: ArrayOptions) -> None:
        """Settle the metadata of a store that is one array, and no checkpoint. Raise if its group cannot take it."""
        self._description = describe_array(self._node, groups_above(self._node), shape, wanted)

    def add_target(self, variable: Variable, axes: Axes, member: str = "", form: Form | None = None) -> Target:
        """Add the array itself, or a `member` of a group, and return it for the workers to write.

        In a checkpoint, the stored elements of a symmetric tensor have its `form`.
        """
        check_storable(variable.dtype)
        options = self._description.zarr_options() | ({"attributes": mark_with_form(form)} if form else {})
        self._targets[member] = self._create_target(variable, axes, member, options)
        return self._targets[member]

    @abstractmethod
    def _create_target(
        self, variable: Variable, axes: Axes, member: str, zarr_options: dict[str, Any]
    ) -> NewTarget: ...

    @abstractmethod
    def final_targets(self) -> list[Target]:
        """Return the arrays as they can be read once the store is in its place."""

    @abstractmethod
    def __enter__(self) -> Self: ...

    @abstractmethod
    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None: ...

    def _metadata_files(self) -> dict[str, bytes]:
        """Return the files of metadata by their keys. The last makes the store visible."""
        if "" in self._targets:
            return self._targets[""].metadata_files
        group = {"zarr_format": 3, "node_type": "group", "attributes": self._description.attributes}
        members = {f"{name}/zarr.json": target.metadata_files["zarr.json"] for name, target in self._targets.items()}
        return members | {"zarr.json": json.dumps(group).encode()}

    def _tell_groups_above(self) -> None:
        if not self._is_checkpoint:
            for group in groups_above(self._node):
                update_consolidated(group, self._metadata_files())

    def _check_groups_above(self) -> None:
        """Raise if a checkpoint, which may be a group and is always of Zarr 3, would be hidden from a group above."""
        for group in groups_above(self._node) if self._is_checkpoint else ():
            if group.zarr_format == 2:
                raise ValueError(f"{group.node} is a Zarr 2 group, which would not see a checkpoint")
            if is_consolidated(group):
                raise ValueError(f"{group.node} has consolidated metadata, which a checkpoint would make stale")

    def _check_may_replace(self, members: Iterable[Node]) -> None:
        """Raise unless what is at the location, with these entries, may be deleted."""
        node_type = self._node.metadata().get("node_type")
        if self._is_checkpoint:
            _require_checkpoint(self._node)
            for member in members if node_type == "group" else ():
                _require_checkpoint(member)
        elif node_type != "array" and self._node.read(".zarray") is None:
            raise FileExistsError(f"{self.location} exists and is not a Zarr array, so it will not be replaced")
        elif not self._overwrite:
            raise FileExistsError(f"{self.location} exists. Pass overwrite=True to replace it.")


def _require_checkpoint(node: Node) -> None:
    attributes = node.metadata().get("attributes")
    if not isinstance(attributes, dict) or not is_checkpoint(attributes, node):
        raise FileExistsError(f"{node} exists and is not a checkpoint, so a checkpoint will not replace it")


def check_storable(dtype: DType) -> None:
    """Raise for a dtype that other readers of the store would not know."""
    if is_bfloat16(dtype):
        raise TypeError('Zarr has no bfloat16. Convert the tensor with astype("float32") before you write it.')
