"""Sends a command's text to a file or to standard output."""

import sys
from pathlib import Path

from daskmap.errors import DaskmapError


def check_writable(output: Path, overwrite: bool) -> None:
    """Raise if the file cannot or may not be written, so that a command fails before it does its work."""
    if output.is_dir() or not output.parent.is_dir():
        raise DaskmapError(f"cannot write {output}: give a file's name, in a directory that exists")
    if output.exists() and not overwrite:
        raise DaskmapError(f"{output} exists. Pass --overwrite, or name another file.")


def write_output(text: str, output: Path | None) -> None:
    """Write the text to the file, or to standard output if there is none."""
    if output:
        output.write_text(text, "utf-8")
    else:
        sys.stdout.write(text)
