"""Turns a function into a subcommand."""

import argparse
import textwrap
from collections.abc import Callable
from typing import Any


def add_command(commands: Any, command: Callable[[argparse.Namespace], int], examples: str) -> argparse.ArgumentParser:
    """Add a subcommand, and return its parser. The function's name is its name, and the docstring its help."""
    parser = commands.add_parser(
        command.__name__,
        help=command.__doc__,
        description=command.__doc__,
        epilog=f"examples:{textwrap.indent(examples, '  ')}",
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.set_defaults(command=command)
    return parser
