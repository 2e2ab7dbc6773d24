"""Reads the JSON formats of daskmap. Each starts with its name and version."""

import json
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

import msgspec

from daskmap.errors import FormatError

Decoded = TypeVar("Decoded")


@dataclass(frozen=True, slots=True)
class _Header:
    format: str
    version: int


def decode_json(
    text: str | bytes, kind: str, version: int, stored_as: type[Decoded], migrate: Callable[[Any], None] | None = None
) -> Decoded:
    """Return what the text holds, in any version of the format up to `version`.

    A later version only adds fields, whose defaults are what the earlier ones meant. `migrate` may edit the parsed
    JSON before it is converted.
    """
    try:
        fields = json.loads(text.encode() if isinstance(text, str) else text)
        header = msgspec.convert(fields, _Header)
        if header.format != f"daskmap-{kind}":
            raise ValueError(f"its format is {header.format!r}")
        if not 1 <= header.version <= version:
            raise FormatError(
                f"the {kind} has format version {header.version}; this daskmap reads up to {version}. Upgrade daskmap."
            )
        if migrate:
            migrate(fields)
        return msgspec.convert(fields, stored_as)
    except (msgspec.ValidationError, ValueError, RecursionError) as error:
        raise FormatError(f"not a daskmap {kind}: {error}") from None
