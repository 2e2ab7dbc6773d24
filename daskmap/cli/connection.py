"""Declares the arguments that name a scheduler, and connects a client to it."""

import argparse
import contextlib
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

_TLS_FLAGS = {"--tls-ca-file": "tls_ca_file", "--tls-cert": "tls_client_cert", "--tls-key": "tls_client_key"}
_MAX_SECONDS = 1e6


def _seconds(text: str) -> float:
    """Parse a time-out."""
    try:
        seconds = float(text)
    except ValueError:
        raise argparse.ArgumentTypeError(f"{text} is not a number of seconds") from None
    if not 0 < seconds < _MAX_SECONDS:
        raise argparse.ArgumentTypeError(f"{text} is not a positive number of seconds")
    return seconds


def add_connection_arguments(parser: argparse.ArgumentParser, name: str, default_help: str) -> None:
    """Add the arguments for a scheduler, a time-out and TLS. The address is `name`, which is a flag or a positional."""
    is_flag = name.startswith("-")
    where = parser.add_mutually_exclusive_group()
    where.add_argument(name, nargs=None if is_flag else "?", metavar="ADDRESS", help=f"of a scheduler; {default_help}")
    where.add_argument("--scheduler-file", type=Path, metavar="FILE", help="as written by `dask scheduler`")
    parser.add_argument("--timeout", type=_seconds, default=15, metavar="SECONDS", help="for an answer (default: 15)")
    for flag, destination in _TLS_FLAGS.items():
        parser.add_argument(flag, dest=destination, metavar="FILE", help="as for `dask worker`")


@contextlib.contextmanager
def open_client(arguments: argparse.Namespace) -> Iterator[Any | None]:
    """Connect to the scheduler that the arguments or Dask's settings name. Gives None if there is none."""
    from daskmap.runtime.cluster.admin.connection import connect

    paths = {name: getattr(arguments, name) for name in _TLS_FLAGS.values()}
    tls = {name: path for name, path in paths.items() if path}
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Mismatched versions")  # The doctor says it better.
        client = connect(arguments.scheduler, arguments.scheduler_file, arguments.timeout, tls)
    with contextlib.closing(client) if client else contextlib.nullcontext():
        yield client
