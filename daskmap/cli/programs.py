"""`daskmap plan` and `daskmap run`: one einsum, from extents or from files."""

import argparse
from pathlib import Path
from typing import Any

from daskmap.api.creation import symbol
from daskmap.api.inputs import load
from daskmap.api.machine import Machine
from daskmap.api.numpy.products import einsum
from daskmap.api.options import Options
from daskmap.api.plan import plan as make_plan
from daskmap.cli.commands import add_command
from daskmap.cli.connection import add_connection_arguments, open_client
from daskmap.cli.output import check_writable, write_output
from daskmap.mapping.request import STRATEGIES

_PLAN_EXAMPLES = """
daskmap plan "ik,kj->ij" i=65536 j=65536 k=65536 --nodes 16 --devices 8
daskmap plan "pqrs,pi,qj->ijrs" pqrs=400 ij=40 --machine machine.json --html plan.html
"""
_RUN_EXAMPLES = """
daskmap run "ik,kj->ij" a.npy b.zarr -o c.zarr
daskmap run "ijk,jr,kr->ir" t.tns.gz b.npy c.npy -o m.zarr --scheduler tcp://head:8786
"""


def register(commands: Any) -> None:
    """Add `plan` and `run` to the parser's subcommands."""
    _add_plan_arguments(add_command(commands, plan, _PLAN_EXAMPLES))
    _add_run_arguments(add_command(commands, run, _RUN_EXAMPLES))


def _add_shared_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("subscripts", help="letters, as for numpy.einsum. Quote them: a shell takes > for itself.")
    parser.add_argument("--memory", metavar="SIZE", help='the budget of each device, such as "40 GiB"')
    parser.add_argument("--spread", action="store_true", help="use every device, even where fewer would be faster")
    parser.add_argument("--overwrite", action="store_true", help="replace the output if it exists")


def _add_plan_arguments(parser: argparse.ArgumentParser) -> None:
    _add_shared_arguments(parser)
    parser.add_argument("words", nargs="*", metavar="INDEX=EXTENT", help="ij=100 gives both i and j that extent")
    parser.add_argument("--nodes", type=int, metavar="N", help="default: 1, or the machine's")
    parser.add_argument("--devices", type=int, metavar="N", help="of each node; default: 1, or the machine's")
    parser.add_argument("--machine", type=Path, metavar="FILE", help="from `daskmap calibrate`; default: H100s")
    parser.add_argument("--dtype", type=_parse_dtype, default="float64", help="default: float64")
    parser.add_argument("--strategy", choices=STRATEGIES, default=STRATEGIES[0])
    formats = parser.add_mutually_exclusive_group()
    for flag, meaning in (("--json", "for Plan.from_json"), ("--html", "as a page with pictures")):
        help_text = f"{meaning}; default: standard output"
        formats.add_argument(flag, nargs="?", const="-", type=_parse_file_name, metavar="FILE", help=help_text)


def _add_run_arguments(parser: argparse.ArgumentParser) -> None:
    _add_shared_arguments(parser)
    parser.add_argument("words", nargs="+", metavar="FILE", help="an operand: .npy, Zarr, .tns, .ttx or .mtx")
    parser.add_argument("-o", "--output", required=True, metavar="OUT.zarr")
    add_connection_arguments(parser, "--scheduler", "default: Dask's scheduler-address setting, or else this process")


def _parse_dtype(text: str) -> str:
    if not text.isalnum():
        raise argparse.ArgumentTypeError(f"{text!r} is not a dtype, such as float32")
    return text


def _parse_file_name(text: str) -> str:
    """Refuse subscripts or an extent that follow a flag whose file is optional."""
    if set(text) & set("=>,"):
        raise argparse.ArgumentTypeError(f"{text!r} would be taken for a file. Put this flag last")
    return text


def _given_options(arguments: argparse.Namespace) -> Options:
    """Return only the options that are given, so that Dask's configuration supplies the rest."""
    options = Options()
    if arguments.memory:
        options["memory"] = arguments.memory
    if arguments.spread:
        options["spread"] = arguments.spread
    return options


def _operand_shapes(subscripts: str, assignments: list[str]) -> list[list[int]]:
    """Return the shape of each operand, from words such as "i=1000"."""
    inputs = subscripts.replace(" ", "").partition("->")[0]
    terms = inputs.split(",")
    letters = "".join(terms)
    if odd := [letter for letter in letters if not letter.isalpha()]:
        raise ValueError(f"the subscripts {subscripts!r} have {odd[0]!r}. Give only letters, and put them in quotes.")
    extents = _parse_extents(assignments, letters)
    if missing := [name for name in dict.fromkeys(letters) if name not in extents]:
        example = " ".join(f"{name}=1000" for name in missing)
        raise ValueError(f"no extent is given for {', '.join(missing)}. Add {example}, say.")
    return [[extents[name] for name in term] for term in terms]


def _parse_extents(assignments: list[str], letters: str) -> dict[str, int]:
    extents: dict[str, int] = {}
    for assignment in assignments:
        names, _, extent = assignment.partition("=")
        digits = extent.replace("_", "").replace(",", "")
        if not names or not digits.isdecimal():
            raise ValueError(f"{assignment!r} is not an index and its extent, such as i=1000")
        for name in names:
            if name in extents:
                raise ValueError(f"{assignment}: index {name} is given twice")
            if name not in letters:
                raise ValueError(f"{assignment}: index {name} is not in the subscripts")
            extents[name] = int(digits)
    return extents


def _make_machine(arguments: argparse.Namespace) -> Machine:
    """Return the calibrated machine, or else one of H100s, at the size that the flags give."""
    sizes = {"nodes": arguments.nodes, "devices_per_node": arguments.devices}
    given = {name: size for name, size in sizes.items() if size is not None}
    if arguments.machine:
        return Machine.load(arguments.machine, **given)
    return Machine(**dict.fromkeys(sizes, 1) | given)


def plan(arguments: argparse.Namespace) -> int:
    """Map an einsum onto a machine, from its extents alone."""
    file_name = arguments.json or arguments.html
    output = None if file_name in (None, "-") else Path(file_name)
    if output:
        check_writable(output, arguments.overwrite)
    machine = _make_machine(arguments)
    shapes = _operand_shapes(arguments.subscripts, arguments.words)
    operands = [symbol(shape, arguments.dtype) for shape in shapes]
    options = _given_options(arguments) | Options(machine=machine, strategy=arguments.strategy)
    planned = make_plan(einsum(arguments.subscripts, *operands), **options)
    if arguments.html:
        from daskmap.report.html.markup import document

        text = document(planned._repr_html_())
    elif arguments.json:
        text = f"{planned.to_json()}\n"
    else:
        text = f"{planned}\n"
    write_output(text, output)
    return 0


def run(arguments: argparse.Namespace) -> int:
    """Run an einsum on files, and write the result as a Zarr array."""
    if Path(arguments.output).exists() and not arguments.overwrite:
        raise FileExistsError(f"{arguments.output} exists. Pass --overwrite, or name another output.")
    if Path(arguments.output).suffix in (".npy", ".npz", ".h5", ".tns", ".mtx"):
        raise ValueError(f"the result is a Zarr array, so {arguments.output} should end in .zarr")
    result = einsum(arguments.subscripts, *map(load, arguments.words)).todense()
    with open_client(arguments) as client:
        options = _given_options(arguments) | Options(client=client)
        result.to_zarr(arguments.output, arguments.overwrite, **options)
    print(f"Wrote {arguments.output}: shape {result.shape}, {result.dtype}")
    return 0
