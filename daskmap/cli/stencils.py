"""`daskmap stencil`."""

import argparse
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from daskmap.api.stencils.arguments import boundaries_of, degree_of
from daskmap.cli.commands import add_command
from daskmap.cli.output import emit, writable
from daskmap.errors import DaskmapError
from daskmap.frontend.stencil import Stencil
from daskmap.kernels.stencil import standalone


def register(commands: Any) -> None:
    each = add_command(
        commands, stencil, "\ndaskmap stencil heat.c --emit cuda -o heat.cu && nvcc --fmad=false heat.cu"
    )
    each.add_argument(
        "file", type=Path, metavar="FILE.c", help="with its loops between #pragma scop and #pragma endscop"
    )
    each.add_argument("--emit", choices=["cuda"], help="write host and kernel code that nvcc builds on its own")
    each.add_argument("-o", "--output", type=Path, metavar="FILE", help="default: standard output")
    each.add_argument("--overwrite", action="store_true", help="replace the file if it exists")
    each.add_argument("-D", dest="define", action="append", default=[], metavar="NAME[=VALUE]", help="define a macro")
    each.add_argument("-I", dest="include", action="append", default=[], metavar="DIR", help="look there for headers")
    each.add_argument(
        "--degree", type=int, metavar="N", help="steps in one pass; by default the model's best for an H100"
    )
    each.add_argument(
        "--boundary", nargs="+", default=["fixed"], metavar="KIND", help="as for dm.stencil (default: fixed)"
    )
    each.add_argument("--value", type=float, default=0.0, help="beyond a constant boundary (default: 0)")


def stencil(arguments: argparse.Namespace) -> int:
    """Say what stencil a C file holds, or write it as CUDA with temporal blocking."""
    if arguments.output and not arguments.emit:
        raise DaskmapError("--output needs --emit cuda")
    output = arguments.output and writable(arguments.output, arguments.overwrite)
    if output and output.exists() and output.samefile(arguments.file):
        raise DaskmapError(f"{output} is the source. Name another file with --output.")
    define = {
        name: value if has_value else 1 for name, has_value, value in (d.partition("=") for d in arguments.define)
    }
    kinds = " ".join(arguments.boundary).replace(",", " ").split()
    boundary = kinds[0] if len(kinds) == 1 else kinds
    found = Stencil.from_c(arguments.file, define=define, include=arguments.include)
    text = _cuda_program(found, boundary, arguments.value, arguments.degree) if arguments.emit else f"{found}\n"
    emit(text, output)

    return 0


def _cuda_program(update: Stencil, boundary: str | Sequence[str], value: float, degree: int | None) -> str:
    """In the configuration that the model ranks first on an H100, at the size of AN5D's benchmarks."""
    form, shape = update._form, {1: (2**28,), 2: (16384,) * 2, 3: (512,) * 3}[update.ndim]
    domain = form.domain(shape, update.dtype, boundaries_of(boundary, update.ndim), value, form.fields)
    degree = degree_of(degree)
    return standalone.program(domain, {str(field): field.axes or () for field in form.fields}, degree)
