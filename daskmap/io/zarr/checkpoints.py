"""The mark by which a Zarr array or group is known as a checkpoint."""

from collections.abc import Mapping
from typing import Any

from daskmap.errors import FormatError

CHECKPOINT = {"daskmap": {"format": "checkpoint", "version": 1}}
"""The attributes of a Zarr array or group that is a checkpoint."""


def is_checkpoint(attributes: Mapping[str, Any], place: object) -> bool:
    """Raises for one of a later version."""
    mark, ours = attributes.get("daskmap"), CHECKPOINT["daskmap"]
    if not isinstance(mark, dict) or mark.get("format") != ours["format"]:
        return False
    if (version := mark.get("version")) != ours["version"]:
        raise FormatError(f"{place} is a checkpoint of version {version}; this daskmap reads 1. Upgrade daskmap.")
    return True
