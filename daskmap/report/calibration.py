"""Writes and reads calibrations as JSON, which docs/formats.md describes, and shows them as text."""

import json
import os
from collections.abc import Iterator
from dataclasses import asdict
from pathlib import Path
from typing import Any

import msgspec

from daskmap.errors import FormatError
from daskmap.formatting import format_bytes, format_seconds
from daskmap.io.json_formats import decode_json
from daskmap.topology import Calibration, Link, convert_scheduler_figures

VERSION = 2
_MAX_FILE_BYTES = 1 << 20


def dumps(calibration: Calibration) -> str:
    """Return the text of a calibration's JSON file."""
    fields = {"format": "daskmap-calibration", "version": VERSION, **asdict(calibration)}
    return json.dumps(fields, indent=2) + "\n"


def load_calibration(path: str | os.PathLike[str]) -> Calibration:
    """Read a calibration's JSON file. Raises `FormatError` if it is not one."""
    with Path(path).expanduser().open("rb") as file:
        text = file.read(_MAX_FILE_BYTES + 1)
    try:
        if len(text) > _MAX_FILE_BYTES:
            raise FormatError(f"not a daskmap calibration: it is larger than {format_bytes(_MAX_FILE_BYTES)}")
        return decode_json(text, "calibration", VERSION, Calibration, _migrate)
    except FormatError as error:
        raise FormatError(f"{path}: {error}") from None


def _migrate(fields: Any) -> None:
    """Turn the JSON of version 1 into that of version 2, in place. Its times are all those of Dask's scheduler."""
    if fields["version"] > 1:
        return
    old = msgspec.convert(fields, Calibration)
    rates = old.topology.rates
    has_link = old.within_nodes or old.between_nodes
    figures = convert_scheduler_figures(rates.latency, rates.task_seconds)
    fields["task_seconds"] = figures["task_seconds"]
    fields["dispatch_seconds"] = figures["dispatch_seconds"]
    if has_link:
        fields["start_seconds"] = figures["start_seconds"]
    for link in filter(None, (fields["within_nodes"], fields["between_nodes"])):
        link["latency"] = figures["latency"]


def calibration_lines(calibration: Calibration) -> Iterator[str]:
    """Yield the lines that `daskmap calibrate` prints."""
    kind = "GPU" if calibration.gpu else "CPU"
    memory = format_bytes(calibration.device_memory)
    yield f"{calibration.topology}: {kind} workers over {calibration.protocol}, with {memory} each for plans"
    yield f"  float64 GEMM   {calibration.flop_rate / 1e9:,.0f} GFLOP/s a device"
    yield f"  memory         {format_bytes(calibration.memory_bandwidth)}/s"
    yield f"  within nodes   {_describe_link(calibration.within_nodes)}"
    yield f"  between nodes  {_describe_link(calibration.between_nodes)}"
    yield f"  to the client  {format_bytes(calibration.client_bandwidth)}/s"
    yield f"  a task         {format_seconds(calibration.task_seconds)}"
    each_device = format_seconds(calibration.dispatch_seconds)
    yield f"  a run          {format_seconds(calibration.start_seconds)}, and {each_device} for each device"


def _describe_link(link: Link | None) -> str:
    if not link:
        return "no such link here"
    return f"{format_bytes(link.bandwidth)}/s, {format_seconds(link.latency)} a message"
