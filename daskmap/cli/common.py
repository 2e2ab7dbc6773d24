"""What the commands share: their arguments for a scheduler, and their output."""

import argparse
import contextlib
import sys
import textwrap
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from daskmap.errors import DaskmapError

_TLS_FLAGS = {"--tls-ca-file": "tls_ca_file", "--tls-cert": "tls_client_cert", "--tls-key": "tls_client_key"}


def add_command(commands: Any, command: Callable[[argparse.Namespace], int], examples: str) -> argparse.ArgumentParser:
    parser = commands.add_parser(
        command.__name__,
        help=command.__doc__,
        description=command.__doc__,
        epilog=f"examples:{textwrap.indent(examples, '  ')}",
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.set_defaults(command=command)
    return parser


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
def connected(arguments: argparse.Namespace) -> Iterator[Any | None]:
    """None if no scheduler is named."""
    from daskmap.runtime.connection import connect

    tls = {name: path for name in _TLS_FLAGS.values() if (path := getattr(arguments, name))}
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Mismatched versions")  # The doctor says it better.
        client = connect(arguments.scheduler, arguments.scheduler_file, arguments.timeout, tls)
    with contextlib.closing(client) if client else contextlib.nullcontext():
        yield client


def writable(output: Path, overwrite: bool) -> Path:
    if output.is_dir() or not output.parent.is_dir():
        raise DaskmapError(f"cannot write {output}: give a file's name, in a directory that exists")
    if output.exists() and not overwrite:
        raise DaskmapError(f"{output} exists. Pass --overwrite, or name another file.")
    return output


def emit(text: str, output: Path | None) -> None:
    if output:
        output.write_text(text, "utf-8")
    else:
        sys.stdout.write(text)
