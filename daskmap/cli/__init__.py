"""The `daskmap` command."""

import argparse
import sys
from collections.abc import Sequence
from typing import NoReturn

from daskmap.cli import clusters, programs, stencils
from daskmap.errors import DaskmapError
from daskmap.release import VERSION

_EXIT_ERROR = 2
_EXIT_INTERRUPTED = 130


class _Parser(argparse.ArgumentParser):
    """A parser whose errors take one line, without the usage."""

    def error(self, message: str) -> NoReturn:
        self.exit(_EXIT_ERROR, f"{self.prog}: {message}. See `{self.prog} --help`.\n")


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command that the arguments name, and return its exit status."""
    arguments = _parse_arguments(argv)
    try:
        return arguments.command(arguments)
    except (DaskmapError, OSError, ValueError, TypeError, RuntimeError, EOFError) as error:
        print(f"daskmap: {_describe_error(error)}", file=sys.stderr)
        return _EXIT_ERROR
    except KeyboardInterrupt:
        return _EXIT_INTERRUPTED


def _parse_arguments(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = _Parser(
        prog="daskmap", description="Plan and run einsums; examine and measure a cluster; translate stencils."
    )
    parser.add_argument("--version", action="version", version=f"daskmap {VERSION}")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for module in (programs, clusters, stencils):
        module.register(commands)
    arguments, unparsed = parser.parse_known_args(argv)
    # argparse takes a list of words only in one run, and people put flags among them.
    if hasattr(arguments, "words") and not any(word.startswith("-") for word in unparsed):
        arguments.words += unparsed
    elif unparsed:
        parser.error(f"unrecognized arguments: {' '.join(unparsed)}")
    return arguments


def _describe_error(error: Exception) -> str:
    """Return an error and its notes on one line. A time-out has no message, so it is given one."""
    notes = [note for note in getattr(error, "__notes__", ()) if not note.startswith("daskmap:")]
    message = ". ".join([str(error), *notes])
    return " ".join(message.split()) or "the scheduler did not answer in time"
