"""Calibrations as JSON, which docs/clusters.md describes, and as text."""

import json
import os
from collections.abc import Iterator
from dataclasses import asdict
from pathlib import Path

from daskmap.errors import FormatError
from daskmap.formatting import format_bytes, format_seconds
from daskmap.io.json_formats import decode_json
from daskmap.topology import Calibration

VERSION = 1
_LARGEST = 1 << 20


def dumps(calibration: Calibration) -> str:
    return json.dumps({"format": "daskmap-calibration", "version": VERSION, **asdict(calibration)}, indent=2) + "\n"


def load(path: str | os.PathLike[str]) -> Calibration:
    with Path(path).expanduser().open("rb") as file:
        text = file.read(_LARGEST + 1)
    try:
        if len(text) > _LARGEST:
            raise FormatError(f"not a daskmap calibration: it is larger than {format_bytes(_LARGEST)}")
        return decode_json(text, "calibration", VERSION, Calibration)
    except FormatError as error:
        raise FormatError(f"{path}: {error}") from None


def lines(calibration: Calibration) -> Iterator[str]:
    kind, memory = "GPU" if calibration.gpu else "CPU", format_bytes(calibration.device_memory)
    yield f"{calibration.topology}: {kind} workers over {calibration.protocol}, with {memory} each for plans"
    yield f"  float64 GEMM   {calibration.flop_rate / 1e9:,.0f} GFLOP/s a device"
    yield f"  memory         {format_bytes(calibration.memory_bandwidth)}/s"
    for name, link in (("within nodes ", calibration.within_nodes), ("between nodes", calibration.between_nodes)):
        figures = link and f"{format_bytes(link.bandwidth)}/s, {format_seconds(link.latency)} an exchange"
        yield f"  {name}  {figures or 'no such link here'}"
    yield f"  to the client  {format_bytes(calibration.client_bandwidth)}/s"
    yield f"  a task         {format_seconds(calibration.task_seconds)}"
