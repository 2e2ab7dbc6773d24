"""Compiled kernels on disk. An entry is a checksum and the code, under a hash of all that the code depends on."""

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


def remembered(key: str) -> bytes | None:
    with contextlib.suppress(OSError):
        entry = (path := _path(key)).read_bytes()
        if entry[:_CHECKSUM_BYTES] == _checksum(path, code := entry[_CHECKSUM_BYTES:]):
            return code
    return None


def cached(key: str, compile_: Callable[[], bytes]) -> bytes:
    """An entry that is missing, damaged or out of reach costs a compile and nothing else."""
    if (code := remembered(key)) is not None:
        return code
    code, path = compile_(), _path(key)
    draft = path.with_suffix(f".{uuid.uuid4().hex}")
    with contextlib.suppress(OSError):
        path.parent.mkdir(0o700, parents=True, exist_ok=True)
        try:
            draft.write_bytes(_checksum(path, code) + code)
            draft.replace(path)  # Atomic, so that another worker reads all of it or none.
        finally:
            draft.unlink(missing_ok=True)
    return code
