"""Tells URLs from paths, and keeps the credentials in a URL out of what is shown or stored."""

import re
from collections.abc import Mapping
from typing import Any

_PROTOCOLS = re.compile(r"([A-Za-z][\w+.-]*::)*[A-Za-z][\w+.-]*://")
_USER_INFO = re.compile(r"(?<=://)[^/\s]*@")
_QUERY = re.compile(r"(://[^?\s]*)\?[^\s'\"]*")


def is_url(location: str) -> bool:
    """Return whether the location starts with a protocol, such as s3://."""
    return bool(_PROTOCOLS.match(location))


def check_no_storage_options(path: str, storage_options: Mapping[str, Any] | None) -> None:
    """Raise if storage options were given for a location that cannot use them."""
    if storage_options:
        raise ValueError(f"storage_options= is for a Zarr array at a URL, and {redact(path)} is not one")


def redact(text: str) -> str:
    """Remove the password and the query, which may hold a signature, from each URL in the text."""
    return _QUERY.sub(r"\1", _USER_INFO.sub(_keep_user_name, text))


def _keep_user_name(match: re.Match[str]) -> str:
    """Return the user's part of a URL if it is only a name, and otherwise nothing."""
    # Azure's URLs have the container in the place of a user's name. Over HTTP, the name itself may be a token.
    is_http = match.string[: match.start()].endswith(("http://", "https://"))
    return "" if is_http or ":" in match[0] else match[0]
