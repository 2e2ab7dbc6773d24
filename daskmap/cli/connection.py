"""The arguments that name a scheduler, and the client for them."""

import argparse
import contextlib
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

_TLS_FLAGS = {"--tls-ca-file": "tls_ca_file", "--tls-cert": "tls_client_cert", "--tls-key": "tls_client_key"}


def _seconds(text: str) -> float:
    if not 0 < (seconds := float(text)) < 1e6:
        raise argparse.ArgumentTypeError(f"{text} is not a positive number of seconds")
    return seconds


def add_connection(parser: argparse.ArgumentParser, name: str, default: str) -> None:
    """`name` is that of the scheduler's address, as a flag or not."""
    where = parser.add_mutually_exclusive_group()
    where.add_argument(
        name, nargs=None if name[0] == "-" else "?", metavar="ADDRESS", help=f"of a scheduler; {default}"
    )
    where.add_argument("--scheduler-file", type=Path, metavar="FILE", help="as written by `dask scheduler`")
    parser.add_argument("--timeout", type=_seconds, default=15, metavar="SECONDS", help="for an answer (default: 15)")
    for flag, destination in _TLS_FLAGS.items():
        parser.add_argument(flag, dest=destination, metavar="FILE", help="as for `dask worker`")


@contextlib.contextmanager
def open_client(arguments: argparse.Namespace) -> Iterator[Any | None]:
    """None if no scheduler is named."""
    from daskmap.runtime.cluster.admin.connection import connect

    tls = {name: path for name in _TLS_FLAGS.values() if (path := getattr(arguments, name))}
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Mismatched versions")  # The doctor says it better.
        client = connect(arguments.scheduler, arguments.scheduler_file, arguments.timeout, tls)
    with contextlib.closing(client) if client else contextlib.nullcontext():
        yield client
