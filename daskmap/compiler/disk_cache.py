"""Keeps the decisions of plans on disk, so that another process need not search again.

An entry is a checksum and JSON, in a file that is named by a hash of all that the plan depends on.

Reading one does not import Z3. Refusals are not kept. Writes are atomic, so processes can share the directory.
"""

import contextlib
import json
import os
import re
import sys
import time
from collections.abc import Callable, Hashable
from dataclasses import dataclass, fields, is_dataclass, replace
from enum import Enum
from functools import cache
from pathlib import Path
from types import FunctionType
from typing import Any, Literal

import msgspec
import numpy as np
from xxhash import xxh3_128

from daskmap.compiler.executable import CompiledPlan
from daskmap.errors import FormatError
from daskmap.io.json_formats import decode_json
from daskmap.kernels.codegen.cache import read_checked, write_checked
from daskmap.mapping.loop_costs import cost_model
from daskmap.mapping.request import Request
from daskmap.mapping.schedule import Schedule
from daskmap.mapping.solve.strategies import may_stay_on_one_device
from daskmap.program.items import Items
from daskmap.program.program import Program
from daskmap.release import VERSION as RELEASE

VERSION = 1
MAX_BYTES = 32 << 20
"""The most that all entries take together."""
_BLOCK_BYTES = 4096
"""A file counts as at least this large, which also limits their number."""
_FILE_NAME = re.compile(r"plan-[0-9a-f]{32}(\.[0-9a-f]{32})?")
"""Matches an entry, or the draft of one. No other file of the directory is counted or deleted."""

_PACKAGE = Path(__file__).parent.parent
_SOURCES = ("compiler/**/*.py", "mapping/**/*.py", "ops/**/*.py", "program/**/*.py", "transforms/**/*.py", "*.py")
"""The files of the package whose code decides a plan."""
_LIBRARIES = ("z3-solver", "opt_einsum", "numpy")
_IMPORT_TIME = time.time()


class _NoStableKey(Exception):
    """Something that a plan depends on cannot be described alike in every process."""


@dataclass(frozen=True, slots=True)
class Decisions:
    """What an entry holds."""

    format: Literal["daskmap-cached-plan"]
    version: int
    program_hash: str
    """The hash of the program that the schedule maps. That follows the `paths`, unlike the one in the entry's key."""
    schedule: Schedule
    paths: tuple[int, ...]
    is_fused: bool

    def plan_for(self, program: Program, request: Request) -> CompiledPlan | None:
        """Return the plan, or None if it was made for another program."""
        with contextlib.suppress(_NoStableKey):
            if stable_hash(program) == self.program_hash:
                # JSON makes a float of a speed that the user gave as an integer.
                schedule = replace(self.schedule, topology=request.topology)
                return CompiledPlan(program.structure(), request, schedule, self.paths, self.is_fused)
        return None


@dataclass(frozen=True, slots=True)
class Entry:
    """The file for one plan, which may not exist yet. No failure to read or write it raises."""

    path: Path

    def read(self) -> Decisions | None:
        """Return the decisions and mark them as just used, or return None if they are missing or unusable."""
        text = read_checked(self.path)
        if text is None:
            return None
        try:
            decisions = decode_json(text, "cached-plan", VERSION, Decisions)
        except FormatError:
            return None
        with contextlib.suppress(OSError):
            os.utime(self.path)
        return decisions

    def write(self, plan: CompiledPlan) -> None:
        """Store the plan's decisions, and make room for them."""
        with contextlib.suppress(_NoStableKey, OSError):
            decisions = Decisions(
                format="daskmap-cached-plan",
                version=VERSION,
                program_hash=stable_hash(plan.program),
                schedule=plan.schedule,
                paths=plan.paths,
                is_fused=plan.is_fused,
            )
            text = msgspec.json.encode(decisions)
            if len(text) < MAX_BYTES:
                write_checked(self.path, text)
                _evict(self.path.parent)


class DiskCache:
    """The plans that any process has used most lately."""

    def __init__(self) -> None:
        self.find_directory: Callable[[], Path | None] = lambda: None
        """Gives the directory, or None if no plans are kept. The API sets this, since the compiler knows no Dask."""

    def entry_for(self, program: Program, request: Request, context: Hashable) -> Entry | None:
        """Return the entry for a plan, or None if that is not to be kept. `context` is all else that it depends on."""
        if _needs_no_search(program, request):
            return None
        directory = self.find_directory()
        if directory is None:
            return None
        fingerprint = _code_fingerprint()
        if fingerprint is None:
            return None
        try:
            key = stable_hash((VERSION, fingerprint, program, request, context))
        except _NoStableKey:
            return None
        return Entry(directory / f"plan-{key}")


disk_cache = DiskCache()


def _needs_no_search(program: Program, request: Request) -> bool:
    """Return whether the mapper has no reason to leave the first device, and the tensors fit there."""
    if not may_stay_on_one_device(program, request):
        return False
    if program.nbytes <= request.memory:
        return True
    return cost_model(program, request.topology, request.to_client).live_bytes().max(initial=0) <= request.memory


def _evict(directory: Path) -> None:
    """Delete the entries that were used least lately, until the rest are within the limit."""
    files = []
    for name in filter(_FILE_NAME.fullmatch, os.listdir(directory)):
        with contextlib.suppress(OSError):  # Another process may be evicting too.
            status = os.stat(os.path.join(directory, name))
            files.append((status.st_mtime_ns, name, max(status.st_size, _BLOCK_BYTES)))
    total_bytes = 0
    for _, name, nbytes in sorted(files, reverse=True):
        total_bytes += nbytes
        if total_bytes > MAX_BYTES:
            with contextlib.suppress(OSError):
                (directory / name).unlink()


@cache
def _code_fingerprint() -> str | None:
    """Return a hash of the code that makes plans, or None if there is no telling which code this process runs."""
    from importlib import metadata

    paths = sorted(path for pattern in _SOURCES for path in _PACKAGE.glob(pattern))
    try:
        # The metadata gives Z3's release without the cost of importing it.
        releases = tuple(metadata.version(library) for library in _LIBRARIES)
        sources = tuple(xxh3_128(path.read_bytes()).hexdigest() for path in paths)
        is_edited_since_import = any(path.stat().st_mtime > _IMPORT_TIME for path in paths)
    except (OSError, metadata.PackageNotFoundError):
        return None
    if is_edited_since_import:
        return None
    return stable_hash((RELEASE, sys.version_info[:2], releases, sources))


def stable_hash(value: Any) -> str:
    """Return a hash of all that `==` compares in the value. Unlike `hash`, it is the same in every process."""
    return xxh3_128(json.dumps(_describe(value)).encode()).hexdigest()


def _describe(value: Any) -> Any:
    """Return the value as lists and scalars. It takes no `repr`, which may leave things out or hold an address."""
    match value:
        case None | int() | float() | str():
            return value
        case tuple():
            return [_describe(item) for item in value]
        case Enum():
            return value.name
        case np.dtype():
            return [value.name, value.str]
        case np.integer() | np.floating() | np.bool_():
            return value.item()
        case Items():
            return value.digest
        case FunctionType():  # The mapper never calls the function of a Combine.
            return [value.__module__, value.__qualname__]
    kind: type = type(value)
    return [kind.__qualname__, *(_describe(getattr(value, name)) for name in _compared_fields(kind))]


@cache
def _compared_fields(kind: type) -> tuple[str, ...]:
    """Return the fields that count in `==`. The fingerprint covers only daskmap's own classes, so others raise."""
    if not kind.__module__.startswith("daskmap.") or not is_dataclass(kind):
        raise _NoStableKey(kind.__qualname__)
    return tuple(field.name for field in fields(kind) if field.compare)
