"""Keeps compiled kernels on disk. An entry is a checksum and the code, under a hash of all that the code depends on.

The cache of plans keeps its entries in the same kind of file.

A kernel's entry is a few KiB, and its key has the source, the compiler's version and the processor. A damaged entry is
compiled again, and a directory that cannot be written only costs time.
"""

import contextlib
import uuid
from collections.abc import Callable
from pathlib import Path

from xxhash import xxh3_128

_CHECKSUM_BYTES = 16


def user_cache_directory() -> Path:
    """Return daskmap's folder in the user's cache directory."""
    from platformdirs import user_cache_path

    return user_cache_path("daskmap")


def _path(key: str) -> Path:
    return user_cache_directory() / "kernels" / xxh3_128(key.encode()).hexdigest()


def _checksum(path: Path, content: bytes) -> bytes:
    return xxh3_128(path.name.encode() + content).digest()


def read_entry(key: str) -> bytes | None:
    """Return the entry under a key, or None if it is missing, damaged or unreadable."""
    return read_checked(_path(key))


def read_or_compile(key: str, compile_: Callable[[], bytes]) -> bytes:
    """Return the entry under a key, or else compile it and store it. A cache that fails costs only the compile."""
    code = read_entry(key)
    if code is None:
        code = compile_()
        write_checked(_path(key), code)
    return code


def read_checked(path: Path) -> bytes | None:
    """Return what `write_checked` put in a file, or None if it is missing, damaged, renamed or unreadable."""
    with contextlib.suppress(OSError):
        entry = path.read_bytes()
        content = entry[_CHECKSUM_BYTES:]
        if entry[:_CHECKSUM_BYTES] == _checksum(path, content):
            return content
    return None


def write_checked(path: Path, content: bytes) -> None:
    """Write a file with a checksum of its name and content, or do nothing if that fails."""
    draft = path.with_suffix(f".{uuid.uuid4().hex}")
    with contextlib.suppress(OSError):
        path.parent.mkdir(0o700, parents=True, exist_ok=True)
        try:
            draft.write_bytes(_checksum(path, content) + content)
            draft.replace(path)  # Atomic, so that another worker reads all of it or none.
        finally:
            draft.unlink(missing_ok=True)
