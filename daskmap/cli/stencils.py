"""`daskmap stencil`: describes the stencil in a C file, or translates it to CUDA."""

import argparse
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from daskmap.api.stencils.arguments import boundaries_of, degree_of
from daskmap.cli.commands import add_command
from daskmap.cli.output import check_writable, write_output
from daskmap.errors import DaskmapError
from daskmap.frontend.stencil import Stencil
from daskmap.kernels.stencil import standalone

_EXAMPLES = "\ndaskmap stencil heat.c --emit cuda -o heat.cu && nvcc --fmad=false heat.cu"
_TUNING_SHAPES = {1: (2**28,), 2: (16384,) * 2, 3: (512,) * 3}
"""The grid for which a configuration is chosen, by the count of axes. These are the sizes of AN5D's benchmarks."""


def register(commands: Any) -> None:
    """Add `stencil` to the parser's subcommands."""
    parser = add_command(commands, stencil, _EXAMPLES)
    parser.add_argument(
        "file", type=Path, metavar="FILE.c", help="with its loops between #pragma scop and #pragma endscop"
    )
    parser.add_argument("--emit", choices=["cuda"], help="write host and kernel code that nvcc builds on its own")
    parser.add_argument("-o", "--output", type=Path, metavar="FILE", help="default: standard output")
    parser.add_argument("--overwrite", action="store_true", help="replace the file if it exists")
    parser.add_argument("-D", dest="define", action="append", default=[], metavar="NAME[=VALUE]", help="define a macro")
    parser.add_argument("-I", dest="include", action="append", default=[], metavar="DIR", help="look there for headers")
    parser.add_argument(
        "--degree", type=int, metavar="N", help="steps in one pass; by default the model's best for an H100"
    )
    parser.add_argument(
        "--boundary", nargs="+", default=["fixed"], metavar="KIND", help="as for dm.stencil (default: fixed)"
    )
    parser.add_argument("--value", type=float, default=0.0, help="beyond a constant boundary (default: 0)")


def stencil(arguments: argparse.Namespace) -> int:
    """Say what stencil a C file holds, or write it as CUDA with temporal blocking."""
    if arguments.output and not arguments.emit:
        raise DaskmapError("--output needs --emit cuda")
    output = arguments.output
    if output:
        check_writable(output, arguments.overwrite)
        if output.exists() and output.samefile(arguments.file):
            raise DaskmapError(f"{output} is the source. Name another file with --output.")
    macros = _parse_macros(arguments.define)
    update = Stencil.from_c(arguments.file, define=macros, include=arguments.include)
    if arguments.emit:
        boundary = _parse_boundary(arguments.boundary)
        text = _cuda_program(update, boundary, arguments.value, arguments.degree)
    else:
        text = f"{update}\n"
    write_output(text, output)
    return 0


def _parse_macros(definitions: Sequence[str]) -> dict[str, str | int]:
    """Return the macros of the -D flags. One without a value is 1, as for a C compiler."""
    macros: dict[str, str | int] = {}
    for definition in definitions:
        name, equals, value = definition.partition("=")
        macros[name] = value if equals else 1
    return macros


def _parse_boundary(words: Sequence[str]) -> str | list[str]:
    """Return one kind of boundary for all axes, or one for each. Spaces or commas separate them."""
    kinds = " ".join(words).replace(",", " ").split()
    return kinds[0] if len(kinds) == 1 else kinds


def _cuda_program(update: Stencil, boundary: str | Sequence[str], value: float, degree: int | None) -> str:
    """Return a whole CUDA program, in the configuration that the model ranks first on an H100."""
    form = update._form
    shape = _TUNING_SHAPES[update.ndim]
    boundaries = boundaries_of(boundary, update.ndim)
    domain = form.make_domain(shape, update.dtype, boundaries, value, form.fields)
    field_axes = {str(field): field.axes or () for field in form.fields}
    return standalone.generate_program(domain, field_axes, degree_of(degree))
