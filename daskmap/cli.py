"""The `daskmap` command."""

import argparse
import contextlib
import sys
import warnings
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from daskmap.api.machine import local_cluster
from daskmap.api.stencils import cuda_program
from daskmap.errors import DaskmapError
from daskmap.frontend.stencil import Stencil
from daskmap.release import VERSION

_STENCIL_EXAMPLE = "example: daskmap stencil heat.c --emit cuda -o heat.cu && nvcc --fmad=false heat.cu"
_TLS_FLAGS = {"--tls-ca-file": "tls_ca_file", "--tls-cert": "tls_client_cert", "--tls-key": "tls_client_key"}


def main(argv: Sequence[str] | None = None) -> int:
    arguments = _parser().parse_args(argv)
    try:
        return arguments.command(arguments)
    except (DaskmapError, OSError) as error:
        print(f"daskmap: {str(error) or 'the scheduler did not answer in time'}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return 130


def _seconds(text: str) -> float:
    if not 0 < (seconds := float(text)) < 1e6:
        raise argparse.ArgumentTypeError(f"{text} is not a positive number of seconds")
    return seconds


def _parser() -> argparse.ArgumentParser:
    cluster = argparse.ArgumentParser(add_help=False)
    where = cluster.add_mutually_exclusive_group()
    where.add_argument("scheduler", nargs="?", help="its address; by default, Dask's scheduler-address setting")
    where.add_argument("--scheduler-file", type=Path, metavar="FILE", help="as written by `dask scheduler`")
    cluster.add_argument("--timeout", type=_seconds, default=15, metavar="SECONDS", help="for an answer (default: 15)")
    for flag, name in _TLS_FLAGS.items():
        cluster.add_argument(flag, dest=name, metavar="FILE", help="as for `dask worker`")

    parser = argparse.ArgumentParser(prog="daskmap", description="Examine and measure a cluster; translate stencils.")
    parser.add_argument("--version", action="version", version=f"daskmap {VERSION}")
    commands = parser.add_subparsers(required=True)
    for command in (doctor, calibrate):
        each = commands.add_parser(
            command.__name__, parents=[cluster], help=command.__doc__, description=command.__doc__
        )
        each.set_defaults(command=command)
    each = commands.choices["calibrate"]
    each.add_argument("-o", "--output", type=Path, default="machine.json", metavar="FILE", help="default: machine.json")
    each.add_argument("--overwrite", action="store_true", help="replace the file if it exists")
    each = commands.add_parser("stencil", help=stencil.__doc__, description=stencil.__doc__, epilog=_STENCIL_EXAMPLE)
    each.set_defaults(command=stencil)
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
    return parser


@contextlib.contextmanager
def _connected(arguments: argparse.Namespace) -> Iterator[Any | None]:
    """None if no scheduler is named."""
    from daskmap.runtime.connection import connect

    tls = {name: path for name in _TLS_FLAGS.values() if (path := getattr(arguments, name))}
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Mismatched versions")  # The doctor says it better.
        client = connect(arguments.scheduler, arguments.scheduler_file, arguments.timeout, tls)
    with contextlib.closing(client) if client else contextlib.nullcontext():
        yield client


def _writable(arguments: argparse.Namespace) -> Path:
    output = arguments.output
    if output.is_dir() or not output.parent.is_dir():
        raise DaskmapError(f"cannot write {output}: give a file's name, in a directory that exists")
    if output.exists() and not arguments.overwrite:
        raise DaskmapError(f"{output} exists. Pass --overwrite, or name another file with --output.")
    return output


def doctor(arguments: argparse.Namespace) -> int:
    """Say what is wrong with this host and a cluster. Exits with 1 if anything is."""
    from daskmap.report import diagnosis
    from daskmap.report.doctor import cluster_lines, finding_lines, host_lines
    from daskmap.runtime.examination import examine, own_versions, this_host

    host, versions = this_host(), own_versions()
    print(*host_lines(host, versions), "", sep="\n")
    with _connected(arguments) as client:
        if client:
            cluster = examine(client, arguments.timeout)
            print(*cluster_lines(cluster), "", sep="\n")
            findings = diagnosis.of_cluster(cluster, versions)
        else:
            print("No scheduler was named, so no cluster was examined.")
            findings = {finding: ["this host"] for finding in diagnosis.of_host(host)}
    print(*finding_lines(findings), sep="\n")
    return any(finding.is_problem for finding in findings)


def calibrate(arguments: argparse.Namespace) -> int:
    """Measure an idle cluster's speeds, for Machine.load. With no scheduler, those of a local cluster."""
    from daskmap.report.calibration import dumps, lines
    from daskmap.runtime import calibration
    from daskmap.runtime.examination import examine

    output = _writable(arguments)
    with _connected(arguments) as given, contextlib.nullcontext(given) if given else local_cluster() as client:
        for address, failure in examine(client, arguments.timeout).failures.items():
            raise DaskmapError(f"cannot measure worker {address}: {failure}")
        measured = calibration.calibrate(client)
    print(*lines(measured), sep="\n")
    output.write_text(dumps(measured))
    print(f"Saved. Use it with dm.Machine.load({str(output)!r}), or set daskmap.calibration to that path.")
    return 0


def stencil(arguments: argparse.Namespace) -> int:
    """Say what stencil a C file holds, or write it as CUDA with temporal blocking."""
    if arguments.output and not arguments.emit:
        raise DaskmapError("--output needs --emit cuda")
    output = arguments.output and _writable(arguments)
    if output and output.exists() and output.samefile(arguments.file):
        raise DaskmapError(f"{output} is the source. Name another file with --output.")
    define = {
        name: value if has_value else 1 for name, has_value, value in (d.partition("=") for d in arguments.define)
    }
    kinds = " ".join(arguments.boundary).replace(",", " ").split()
    boundary = kinds[0] if len(kinds) == 1 else kinds
    try:
        found = Stencil.from_c(arguments.file, define=define, include=arguments.include)
        text = cuda_program(found, boundary, arguments.value, arguments.degree) if arguments.emit else f"{found}\n"
    except ValueError as error:
        raise DaskmapError(str(error)) from None
    (output.write_text if output else sys.stdout.write)(text)
    return 0
