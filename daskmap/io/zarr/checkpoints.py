"""The mark by which a Zarr array or group is known as a checkpoint."""

from collections.abc import Mapping
from typing import Any

from daskmap.errors import FormatError
from daskmap.io.symmetry import Form, describe_form, read_form
from daskmap.program.box import Shape

CHECKPOINT = {"daskmap": {"format": "checkpoint", "version": 1}}
"""The attributes of a Zarr array or group that is a checkpoint."""
_VERSION_WITH_BLOCKS = 2
"""That of an array with the stored elements of a symmetric tensor. A reader of version 1 must not take it as dense."""


def mark_with_form(form: Form) -> dict[str, Any]:
    """Return the attributes of a checkpoint's array that holds a symmetric tensor."""
    return {"daskmap": CHECKPOINT["daskmap"] | {"version": _VERSION_WITH_BLOCKS, "blocks": describe_form(form)}}


def form_in(attributes: Mapping[str, Any], shape: Shape, place: str) -> Form | None:
    """Return the form of the symmetric tensor that an array of this shape stores, or None if it is dense."""
    if not is_checkpoint(attributes, place) or attributes["daskmap"]["version"] != _VERSION_WITH_BLOCKS:
        return None
    return read_form(attributes["daskmap"].get("blocks"), shape, place)


def is_checkpoint(attributes: Mapping[str, Any], place: object) -> bool:
    """Return whether the attributes mark a checkpoint. One of a later version raises an error that names `place`."""
    mark = attributes.get("daskmap")
    expected = CHECKPOINT["daskmap"]
    if not isinstance(mark, dict) or mark.get("format") != expected["format"]:
        return False
    version = mark.get("version")
    if version not in (expected["version"], _VERSION_WITH_BLOCKS):
        raise FormatError(f"{place} is a checkpoint of version {version}; this daskmap reads 1 and 2. Upgrade daskmap.")
    return True
