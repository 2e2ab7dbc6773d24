"""The `daskmap` command."""

import argparse
import sys
from collections.abc import Sequence
from typing import NoReturn

from daskmap.cli import clusters, programs, stencils
from daskmap.errors import DaskmapError
from daskmap.release import VERSION


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: {message}. See `{self.prog} --help`.\n")


def main(argv: Sequence[str] | None = None) -> int:
    parser = _Parser(
        prog="daskmap", description="Plan and run einsums; examine and measure a cluster; translate stencils."
    )
    parser.add_argument("--version", action="version", version=f"daskmap {VERSION}")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for module in (programs, clusters, stencils):
        module.register(commands)
    arguments, left = parser.parse_known_args(argv)
    # argparse takes a list of words only in one run, and people put flags among them.
    if hasattr(arguments, "words") and not any(word.startswith("-") for word in left):
        arguments.words += left
    elif left:
        parser.error(f"unrecognized arguments: {' '.join(left)}")
    try:
        return arguments.command(arguments)
    except (DaskmapError, OSError, ValueError, TypeError, RuntimeError, EOFError) as error:
        notes = (each for each in getattr(error, "__notes__", ()) if not each.startswith("daskmap:"))
        message = " ".join(". ".join([str(error), *notes]).split())
        print(f"daskmap: {message or 'the scheduler did not answer in time'}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return 130
