"""Where a command's text goes."""

import sys
from pathlib import Path

from daskmap.errors import DaskmapError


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
