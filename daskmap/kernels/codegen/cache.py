"""Keeps compiled kernels on disk. An entry is a checksum and the code, under a hash of all that the code depends on."""

import contextlib
import uuid
from collections.abc import Callable
from pathlib import Path

from xxhash import xxh3_128

_CHECKSUM_BYTES = 16


def _path(key: str) -> Path:
    from platformdirs import user_cache_path

    return user_cache_path("daskmap") / "kernels" / xxh3_128(key.encode()).hexdigest()


def _checksum(path: Path, code: bytes) -> bytes:
    return xxh3_128(path.name.encode() + code).digest()


def read_entry(key: str) -> bytes | None:
    """Return the entry under a key, or None if it is missing, damaged or unreadable."""
    with contextlib.suppress(OSError):
        path = _path(key)
        entry = path.read_bytes()
        code = entry[_CHECKSUM_BYTES:]
        if entry[:_CHECKSUM_BYTES] == _checksum(path, code):
            return code
    return None


def read_or_compile(key: str, compile_: Callable[[], bytes]) -> bytes:
    """Return the entry under a key, or else compile it and store it. A cache that fails costs only the compile."""
    code = read_entry(key)
    if code is None:
        code = compile_()
        _write(_path(key), code)
    return code


def _write(path: Path, code: bytes) -> None:
    draft = path.with_suffix(f".{uuid.uuid4().hex}")
    with contextlib.suppress(OSError):
        path.parent.mkdir(0o700, parents=True, exist_ok=True)
        try:
            draft.write_bytes(_checksum(path, code) + code)
            draft.replace(path)  # Atomic, so that another worker reads all of it or none.
        finally:
            draft.unlink(missing_ok=True)
