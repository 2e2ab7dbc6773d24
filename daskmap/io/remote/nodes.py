"""An array or a group at a URL."""

from collections.abc import Iterator
from dataclasses import dataclass

from daskmap.io.remote.store import Remote
from daskmap.io.remote.window import run_one
from daskmap.io.zarr.nodes import Node, is_member_name


@dataclass(frozen=True)
class RemoteNode(Node):
    """The objects under one prefix."""

    remote: Remote

    def __str__(self) -> str:
        return self.remote.label

    @property
    def name(self) -> str:
        return self.remote.label.rpartition("/")[2]

    def parent(self) -> Node | None:
        parent = self.remote.parent()
        return RemoteNode(parent) if parent else None

    def children(self) -> Iterator[Node]:
        names = filter(is_member_name, run_one(self.remote.list_names()))
        return (RemoteNode(self.remote.child(name)) for name in names)

    def read(self, key: str) -> bytes | None:
        contents = run_one(self.remote.get(key))
        return None if contents is None else contents.to_bytes()

    def write(self, key: str, contents: bytes) -> None:
        run_one(self.remote.put(key, contents))
