"""The mark by which a Zarr array or group is known as a checkpoint."""

from collections.abc import Mapping
from typing import Any

from daskmap.errors import FormatError

CHECKPOINT = {"daskmap": {"format": "checkpoint", "version": 1}}
"""The attributes of a Zarr array or group that is a checkpoint."""


def is_checkpoint(attributes: Mapping[str, Any], place: object) -> bool:
    """Return whether the attributes mark a checkpoint. One of a later version raises an error that names `place`."""
    mark = attributes.get("daskmap")
    expected = CHECKPOINT["daskmap"]
    if not isinstance(mark, dict) or mark.get("format") != expected["format"]:
        return False
    version = mark.get("version")
    if version != expected["version"]:
        raise FormatError(f"{place} is a checkpoint of version {version}; this daskmap reads 1. Upgrade daskmap.")
    return True
