"""`daskmap plan` and `daskmap run`: one einsum, from extents or from files."""

import argparse
from pathlib import Path
from typing import Any

from daskmap.api.creation import load, symbol
from daskmap.api.machine import Machine
from daskmap.api.numpy.products import einsum
from daskmap.api.options import Options
from daskmap.api.plan import plan as plan_of
from daskmap.cli.commands import add_command
from daskmap.cli.connection import add_connection, open_client
from daskmap.cli.output import emit, writable
from daskmap.mapping.request import STRATEGIES

_PLANS = """
daskmap plan "ik,kj->ij" i=65536 j=65536 k=65536 --nodes 16 --devices 8
daskmap plan "pqrs,pi,qj->ijrs" pqrs=400 ij=40 --machine machine.json --html plan.html
"""
_RUNS = """
daskmap run "ik,kj->ij" a.npy b.zarr -o c.zarr
daskmap run "ijk,jr,kr->ir" t.tns.gz b.npy c.npy -o m.zarr --scheduler tcp://head:8786
"""


def register(commands: Any) -> None:
    planning, running = add_command(commands, plan, _PLANS), add_command(commands, run, _RUNS)
    for each in (planning, running):
        each.add_argument("subscripts", help="letters, as for numpy.einsum. Quote them: a shell takes > for itself.")
        each.add_argument("--memory", metavar="SIZE", help='the budget of each device, such as "40 GiB"')
        each.add_argument("--spread", action="store_true", help="use every device, even where fewer would be faster")
        each.add_argument("--overwrite", action="store_true", help="replace the output if it exists")

    planning.add_argument("words", nargs="*", metavar="INDEX=EXTENT", help="ij=100 gives both i and j that extent")
    planning.add_argument("--nodes", type=int, metavar="N", help="default: 1, or the machine's")
    planning.add_argument("--devices", type=int, metavar="N", help="of each node; default: 1, or the machine's")
    planning.add_argument("--machine", type=Path, metavar="FILE", help="from `daskmap calibrate`; default: H100s")
    planning.add_argument("--dtype", type=_dtype, default="float64", help="default: float64")
    planning.add_argument("--strategy", choices=STRATEGIES, default=STRATEGIES[0])
    forms = planning.add_mutually_exclusive_group()
    for flag, meaning in (("--json", "for Plan.from_json"), ("--html", "as a page with pictures")):
        forms.add_argument(
            flag, nargs="?", const="-", type=_file, metavar="FILE", help=f"{meaning}; default: standard output"
        )

    running.add_argument("words", nargs="+", metavar="FILE", help="an operand: .npy, Zarr, .tns, .ttx or .mtx")
    running.add_argument("-o", "--output", required=True, metavar="OUT.zarr")
    add_connection(running, "--scheduler", "default: Dask's scheduler-address setting, or else this process")


def _dtype(text: str) -> str:
    if not text.isalnum():
        raise argparse.ArgumentTypeError(f"{text!r} is not a dtype, such as float32")
    return text


def _file(text: str) -> str:
    if set(text) & set("=>,"):
        raise argparse.ArgumentTypeError(f"{text!r} would be taken for a file. Put this flag last")
    return text


def _options(arguments: argparse.Namespace) -> Options:
    """Only those that are given, so that Dask's configuration supplies the rest."""
    given: Any = {name: value for name in ("memory", "spread") if (value := getattr(arguments, name))}
    return given


def _shapes(subscripts: str, assignments: list[str]) -> list[list[int]]:
    terms, extents = subscripts.replace(" ", "").partition("->")[0].split(","), dict[str, int]()
    if odd := [letter for letter in "".join(terms) if not letter.isalpha()]:
        raise ValueError(f"the subscripts {subscripts!r} have {odd[0]!r}. Give only letters, and put them in quotes.")
    for each in assignments:
        names, _, extent = each.partition("=")
        if not names or not (digits := extent.replace("_", "").replace(",", "")).isdecimal():
            raise ValueError(f"{each!r} is not an index and its extent, such as i=1000")
        for name in names:
            if name in extents or name not in "".join(terms):
                raise ValueError(
                    f"{each}: index {name} is {'given twice' if name in extents else 'not in the subscripts'}"
                )
            extents[name] = int(digits)
    if missing := [name for name in dict.fromkeys("".join(terms)) if name not in extents]:
        raise ValueError(
            f"no extent is given for {', '.join(missing)}. Add {' '.join(f'{n}=1000' for n in missing)}, say."
        )
    return [[extents[name] for name in term] for term in terms]


def plan(arguments: argparse.Namespace) -> int:
    """Map an einsum onto a machine, from its extents alone."""
    named = arguments.json or arguments.html
    output = writable(Path(named), arguments.overwrite) if named not in (None, "-") else None
    sizes = {"nodes": arguments.nodes, "devices_per_node": arguments.devices}
    figures = {name: size for name, size in sizes.items() if size is not None}
    if arguments.machine:
        machine = Machine.load(arguments.machine, **figures)
    else:
        machine = Machine(**dict.fromkeys(sizes, 1) | figures)
    operands = [symbol(shape, arguments.dtype) for shape in _shapes(arguments.subscripts, arguments.words)]
    options = _options(arguments) | Options(machine=machine, strategy=arguments.strategy)
    made = plan_of(einsum(arguments.subscripts, *operands), **options)
    if arguments.html:
        from daskmap.report.html.markup import document

        emit(document(made._repr_html_()), output)
    else:
        emit(f"{made.to_json() if arguments.json else made}\n", output)
    return 0


def run(arguments: argparse.Namespace) -> int:
    """Run an einsum on files, and write the result as a Zarr array."""
    if Path(arguments.output).exists() and not arguments.overwrite:
        raise FileExistsError(f"{arguments.output} exists. Pass --overwrite, or name another output.")
    if Path(arguments.output).suffix in (".npy", ".npz", ".h5", ".tns", ".mtx"):
        raise ValueError(f"the result is a Zarr array, so {arguments.output} should end in .zarr")
    result = einsum(arguments.subscripts, *map(load, arguments.words)).todense()
    with open_client(arguments) as client:
        result.to_zarr(arguments.output, arguments.overwrite, **_options(arguments) | Options(client=client))
    print(f"Wrote {arguments.output}: shape {result.shape}, {result.dtype}")
    return 0
