"""Compiled kernels on disk. An entry is a checksum and the code, under a hash of all that the code depends on."""

import contextlib
import uuid
from collections.abc import Callable

from xxhash import xxh3_128

_CHECKSUM_BYTES = 16


def cached(key: str, compile_: Callable[[], bytes]) -> bytes:
    """An entry that is missing, damaged or out of reach costs a compile and nothing else."""
    from platformdirs import user_cache_path

    name = xxh3_128(key.encode()).hexdigest()
    path = user_cache_path("daskmap") / "kernels" / name

    def checksum(code: bytes) -> bytes:
        return xxh3_128(name.encode() + code).digest()

    with contextlib.suppress(OSError):
        entry = path.read_bytes()
        if entry[:_CHECKSUM_BYTES] == checksum(code := entry[_CHECKSUM_BYTES:]):
            return code
    code, draft = compile_(), path.with_suffix(f".{uuid.uuid4().hex}")
    with contextlib.suppress(OSError):
        path.parent.mkdir(0o700, parents=True, exist_ok=True)
        try:
            draft.write_bytes(checksum(code) + code)
            draft.replace(path)  # Atomic, so that another worker reads all of it or none.
        finally:
            draft.unlink(missing_ok=True)
    return code
