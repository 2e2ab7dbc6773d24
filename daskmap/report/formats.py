"""Reads the JSON formats of daskmap. Each starts with its name and version."""

import json
from dataclasses import dataclass
from typing import TypeVar

import msgspec

from daskmap.errors import FormatError

Stored = TypeVar("Stored")


@dataclass(frozen=True, slots=True)
class _Header:
    format: str
    version: int


def decoded(text: str | bytes, kind: str, version: int, stored_as: type[Stored]) -> Stored:
    """A later version only adds fields, whose defaults are what the earlier ones meant."""
    try:
        fields = json.loads(text.encode() if isinstance(text, str) else text)
        header = msgspec.convert(fields, _Header)
        if header.format != f"daskmap-{kind}":
            raise ValueError(f"its format is {header.format!r}")
        if not 1 <= header.version <= version:
            raise FormatError(
                f"the {kind} has format version {header.version}; this daskmap reads up to {version}. Upgrade daskmap."
            )
        return msgspec.convert(fields, stored_as)
    except (msgspec.ValidationError, ValueError, RecursionError) as error:
        raise FormatError(f"not a daskmap {kind}: {error}") from None
